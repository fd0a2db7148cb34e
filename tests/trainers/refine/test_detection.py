"""Refining detectors."""

import json
from pathlib import Path

import pytest

from tests.builders import load, nudged, save
from tests.trainers.builders import SMALL
from tests.trainers.scenes import draw_scenes, save_tiny
from trainers.abra.experts import train_class
from trainers.refine.run import refine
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
