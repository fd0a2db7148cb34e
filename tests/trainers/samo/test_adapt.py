"""Stage 2: what each loss trains, what is read, and what is saved."""

import sys

import numpy as np
import pytest
import torch

import weightsurgery as ws
from tests.builders import load
from tests.trainers.builders import CPU, EAGER, network_of
from trainers.data.images import find_pictures
from trainers.samo.adapt import SamoSettings, pseudo_labels, samo_task, train_samo


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_loss_updates_only_its_own_parameters(made, count):
    settings = SamoSettings(experts=count, scores=(0.01,) * count)
    task = samo_task(ws.open_model(made["base"]), find_pictures([made["data"].parent / "images"]), settings, CPU)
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
