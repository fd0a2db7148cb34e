import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weightsurgery as ws
from tests.builders import assert_same, load, nudged, save
from tests.scenes import draw_scenes
from trainers.data.images import find_pictures
from trainers.recipes import DataSpec
from trainers.samo import protocol
from trainers.samo.adapt import SamoSettings, pseudo_labels, samo_task, train_samo
from trainers.samo.files import load_network
from trainers.samo.gate import gate_targets, masks_from
from trainers.samo.network import Network, plain_detector
from trainers.samo.source import train_source
from weightsurgery.formats.checkpoint.reader import open_weights
from weightsurgery.model.families.samo import Architecture, Units, architecture_of

CPU = torch.device("cpu")
SMALL = {"backbone": "resnet18", "weights": "none", "image_size": 64, "rois": 8, "roi_size": 4, "max_steps": 2}
EAGER = {"scores": (0.02, 0.01), "max_steps": 2, "ema": 0.5}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samo")
    data = draw_scenes(folder / "day", 4)
    base = train_source(data=data, out=folder / "base.safetensors", **SMALL).out
    samo = train_samo(base, images=data.parent / "images", out=folder / "samo.safetensors", **EAGER).out
    yield {"data": data, "base": base, "samo": samo}
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def network_of(path):
    return load_network(open_weights(path, "model"), CPU)


@given(st.integers(2, 4), st.floats(-0.5, 0.9), st.integers(0, 99))
def test_masks_are_equation_2_and_partition_the_image(count, margin, seed):
    p = torch.rand(2, count, 9, 7, generator=torch.Generator().manual_seed(seed))
    expected = torch.zeros_like(p)
    for i in reversed(range(count)):
        expected[:, i] = (p[:, i : i + 1] - p[:, :i] > margin).prod(1) * (1 - expected[:, i + 1 :].sum(1))
    masks = masks_from(p, margin)
    assert torch.equal(masks.float(), expected) and (masks.sum(1) == 1).all()


def test_gate_targets_give_overlaps_to_the_earliest_interval():
    boxes = torch.tensor([[0.0, 0, 32, 16], [0, 0, 48, 16], [0, 0, 64, 16], [67, 3, 70, 6], [80, 0, 96, 16]])
    targets = gate_targets(boxes, torch.tensor([0.99, 0.6, 0.2, 0.95, 0.001]), Units.usual(3).intervals, (1, 6))
    assert targets[:, 0].int().tolist() == [[1, 1, 0, 0, 1, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0]]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_loss_updates_only_its_own_parameters(made, count):
    settings = SamoSettings(experts=count, scores=(0.01,) * count)
    task = samo_task(
        open_weights(made["base"], "model"), find_pictures([made["data"].parent / "images"]), settings, CPU
    )
    losses = task.losses(task.load([0, 1], np.random.default_rng(0)))
    owners = {f"expert_{index}": {f"experts.{index}"} for index in range(count)} | (
        {"gate": {"gate"}} if count > 1 else {}
    )
    owners["expert_0"] |= {"backbone", "rpn", "roi_heads"}
    assert losses.keys() == owners.keys()
    for name, loss in losses.items():
        task.student.zero_grad(), loss.backward(retain_graph=True)
        reached = [key.split(".") for key, parameter in task.student.named_parameters() if parameter.grad is not None]
        assert {".".join(key[: 1 + (key[0] == "experts")]) for key in reached} == owners[name]
    assert all(parameter.grad is None for model in (task.teacher, task.base) for parameter in model.parameters())


def test_stage_2_reads_no_label_and_no_source_image(cli, made):
    cli("data shift --fog -o fog", made["data"])
    opened, listening = [], [True]
    sys.addaudithook(lambda event, details: opened.append(str(details[0])) if listening and event == "open" else None)
    result = cli("train samo --images fog --max-steps 2 -o samo.safetensors --model", made["base"])
    listening.clear()
    assert any("fog/images" in path for path in opened)
    assert not [path for path in opened if path.endswith("train.json") or str(made["data"].parent) in path]
    assert "had only 0.00 pseudo-labels" in result.stderr


def test_the_teacher_is_the_moving_average_and_is_what_is_saved(made):
    images = made["data"].parent / "images"
    for ema in (0, 0.75):
        train_samo(made["base"], images=images, out=f"{ema}.safetensors", **EAGER | {"max_steps": 1, "ema": ema})
    start, student, teacher = load(made["base"]), load("0.safetensors"), load("0.75.safetensors")
    name = "rpn.head.cls_logits.weight"
    assert not torch.equal(student[name], start[name])
    torch.testing.assert_close(teacher[name], 0.75 * start[name] + 0.25 * student[name], atol=1e-7, rtol=0)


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


def test_an_expert_without_a_region_is_skipped(cli, made):
    cli("experts expand -n 3 -o three.safetensors", made["base"])
    network, ran, image = network_of("three.safetensors"), [], torch.rand(3, 64, 64)
    for index, expert in enumerate(network.experts):
        expert.register_forward_hook(lambda *_, index=index: ran.append(index))
    torch.testing.assert_close(network([image]), network_of(made["base"])([image]))
    network([image], margin=-1)
    assert ran == [0, 2]
    listed = json.loads(cli("experts list three.safetensors --json").stdout)
    assert [each["interval"] for each in listed["experts"]] == [[0.95, 1.1], [0.48, 0.95], [0.01, 0.48]]
    assert [each["drift"] for each in listed["drift"]] == [0, 0, 0]
    cli("detect --model three.safetensors --masks --gate-margin -1", made["data"].parent / "images/0.png")
    assert "no expert 3" in cli("eval --model three.safetensors --expert 3 --data", made["data"], fails=True)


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


@pytest.mark.parametrize(("backbone", "side"), [("resnet50", 14), ("vgg16", 7)])
def test_the_other_backbones_give_torchvisions_losses(backbone, side):
    architecture = Architecture(backbone, ("a",), 64, 4, side, (16, 32))
    network, images = Network(architecture), [torch.rand(3, 64, 96)]
    with torch.device("meta"):
        detector = plain_detector(architecture)
    detector.load_state_dict(network.state_dict(), assign=True)
    detector.transform.eval()  # In training it draws a size, which would shift the random sampling that follows.
    detector.rpn.anchor_generator = network.rpn.anchor_generator
    targets = [{"boxes": torch.tensor([[5.0, 5, 40, 30]]), "labels": torch.tensor([1])}]
    with torch.no_grad():
        ours = torch.manual_seed(0) and network.losses(*network.shared(images), targets)
        torch.testing.assert_close(ours, torch.manual_seed(0) and detector(images, targets), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("recipe", ["cityscapes_foggy", "sim10k_cityscapes", "voc_watercolor"])
def test_the_example_recipes_are_valid(recipe):
    stated = protocol.Recipe.resolve(Path(__file__).parents[1] / "examples" / f"samo_{recipe}.yml")
    assert SamoSettings.resolve(**stated.stage_2).experts == 2 and stated.classes


def test_the_protocol_runs(made):
    domain = protocol.Domain(train=[DataSpec(data=made["data"])], test=DataSpec(data=made["data"], span=(0, 2)))
    recipe = protocol.Recipe(
        source=domain, target=domain, classes=["car"], seeds=[0], margins=[0], stage_1=SMALL, stage_2=EAGER
    )
    assert len(protocol.run(recipe, Path(), Path("work")).splitlines()) == 2 + 9


def test_proposals_on_uncertain_detections_are_not_taught_as_background(made):
    found = {
        "boxes": torch.tensor([[0.0, 0, 20, 20], [30, 20, 60, 50], [70, 0, 90, 9]]),
        "labels": torch.tensor([1, 2, 1]),
    }
    found["scores"] = torch.tensor([0.9, 0.3, 0.02])
    network, seen = network_of(made["base"]).train(), []
    network.rpn.register_forward_hook(lambda _, __, output: ([found["boxes"] + 1], output[1]))
    network.roi_heads.register_forward_pre_hook(lambda _, given: seen.append(given[1][0][:, 0].tolist()))
    for uncertain in (None, 0.1):
        network.losses(*network.shared([torch.rand(3, 64, 96)]), [pseudo_labels(found, 0.8, uncertain)])
    assert seen == [[1, 31, 71], [1, 71]]
