"""Trained checkpoints through `ws experts`, and back into networks."""

import json
import shutil
from pathlib import Path

import torch

import weightsurgery as ws
from tests.builders import assert_same, load, nudged, save
from tests.trainers.builders import network_of
from trainers.samo.network import plain_detector
from weightsurgery.formats.checkpoint.reader import open_weights
from weightsurgery.model.families.samo import architecture_of


def test_split_then_join_is_exact_and_an_expert_stands_alone(cli, made):
    cli("experts split -o parts", made["samo"])
    cli("experts join parts -o joined.safetensors")
    assert_same(load("joined.safetensors"), load(made["samo"]))
    assert architecture_of(open_weights("joined.safetensors", "")) == architecture_of(open_weights(made["samo"], ""))
    image = torch.rand(3, 64, 96)
    for index in (0, 1):
        part = f"parts/expert-{index}.safetensors"
        detector = plain_detector(architecture_of(open_weights(part, ""))).eval()
        detector.load_state_dict(load(part), strict=True)
        torch.testing.assert_close(
            detector([image]), network_of(made["samo"])([image], expert=index), atol=1e-3, rtol=1e-3
        )
        cli(f"eval --model {part} --predictions alone.json --force --data", made["data"])
        cli(f"eval --expert {index} --predictions within.json --force --data", made["data"], "--model", made["samo"])
        assert json.loads(Path("alone.json").read_text()) == json.loads(Path("within.json").read_text()) != []


def test_joining_what_does_not_belong_together_is_refused(cli, made):
    cli("experts split -o parts", made["samo"])
    moved = {
        "source": made["base"],
        "target": "parts/expert-0.safetensors",
        "tuned": nudged(load(made["base"]), 1, 1e-3),
    }
    ws.teleport(**moved, include="backbone.layer2.*", out="parts/expert-1.safetensors", force=True)
    cli("experts join parts")
    ws.analogy(**moved, include="rpn.*", out="parts/expert-1.safetensors", force=True)
    assert "different shared modules (rpn." in cli("experts join parts --force", fails=True)
    shutil.copy("parts/expert-0.safetensors", "parts/expert-2.safetensors")
    assert "gate for 2 experts" in cli("experts join parts --force", fails=True)
    cli("experts split -o parts --force", made["samo"])
    cli("experts join parts --force")
    assert "not a detector" in cli("experts list", save("other.safetensors", {"a": torch.ones(1)}), fails=True)


def test_units_merge_into_a_plain_detector(cli, made):
    samo, base, name = load(made["samo"]), load(made["base"]), "layer3.0.conv1.weight"
    first, second, origin = samo[f"experts.0.{name}"], samo[f"experts.1.{name}"], base[f"backbone.{name}"]
    lines = {
        "--weight 1 --weight 3": (first + 3 * second) / 4,
        f"--method task_arithmetic --base {made['base']}": first + second - origin,
    }
    for line, expected in lines.items():
        cli(f"experts merge {line} -o merged.safetensors --force", made["samo"])
        merged = network_of("merged.safetensors").state_dict()
        torch.testing.assert_close(merged[f"backbone.{name}"], expected, atol=1e-7, rtol=0)
        assert merged.keys() == base.keys() and torch.equal(
            merged["rpn.head.cls_logits.weight"], samo["rpn.head.cls_logits.weight"]
        )
