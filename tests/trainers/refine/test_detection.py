"""Refining detectors."""

import json
from pathlib import Path

import pytest

import weightsurgery as ws
from tests.builders import load, nudged, save
from tests.trainers.builders import SMALL
from tests.trainers.scenes import draw_scenes, save_tiny
from trainers.abra.experts import train_class
from trainers.loop import Run
from trainers.refine.run import refine
from trainers.samo.network import Network
from trainers.samo.source import train_source


@pytest.mark.parametrize("kind", ["detr", "grounding-dino", "faster-rcnn"])
def test_a_detector_learns_its_teachers_boxes(cli, kind):
    data = draw_scenes("data", 16)
    if kind == "faster-rcnn":
        source = train_source(data=data, out="src.safetensors", **SMALL).out
        finetune = {"tuned": train_source(data=data, out="tuned.safetensors", **SMALL | {"max_steps": 4}).out}
        target = train_source(data=data, out="tgt.safetensors", seed=1, **SMALL).out
    else:
        source, target = save_tiny(kind, "src"), save_tiny(kind, "tgt")
        save(
            "tgt/model.safetensors",
            nudged(load("tgt"), 1, 0.02, [n for n in load("tgt") if n.startswith("model.encoder.")]),
        )
        finetune = {"residual": train_class(source, data=data, classes="bus", out="bus.safetensors", max_steps=2).out}
    result = refine(
        source=source,
        target=target,
        **finetune,
        samples="data/images",
        out="out.safetensors",
        threshold=0.05,
        lr=3e-3,
        epochs=6,
        precision="fp32",
    )
    losses = [json.loads(line)["loss"] for line in Path("out.safetensors.metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] and result.details["agreement_after"] >= result.details["agreement_before"]
    assert "AP50" in cli(f"eval --model {target} --residual out.safetensors --data data").stdout


def test_a_faster_rcnn_student_learns_at_the_size_that_it_will_run_at(monkeypatch):
    data, sides, shared = draw_scenes("data", 16), set(), Network.shared
    source = train_source(data=data, out="src.safetensors", **SMALL | {"max_steps": 1}).out
    tuned = save("tuned.safetensors", nudged(load(source), 1, 1e-3, ["rpn.head.cls_logits.weight"]))

    def watched(network, images):
        batch, features = shared(network, images)
        is_student = any("lora_" in name for name, _ in network.named_parameters())
        sides.update((is_student, min(size)) for size in batch.image_sizes)
        return batch, features

    monkeypatch.setattr(Network, "shared", watched)
    quick = {"threshold": 0.02, "max_steps": 1, "batch_size": 1, "precision": "fp32"}
    refine(
        source=source, target=source, tuned=tuned, samples="data/images", out="r.safetensors", image_size=32, **quick
    )
    assert sides == {(False, 32), (True, 64)}


def test_an_adapter_that_peft_could_not_load_is_refused_before_training(made, monkeypatch):
    model, data = made["grounding-dino"], draw_scenes("data", 16)
    expert = train_class(model, data=data, classes="bus", out="bus.safetensors", max_steps=1).out
    monkeypatch.setattr(Run, "train", None)
    with pytest.raises(ws.SurgeryError, match="PEFT cannot load"):
        refine(expert, source=model, target=model, samples="data/images", out="out", emit="peft", threshold=0.01)
