"""`inspect` gives a verdict only on the evidence of matrices."""

import json

import pytest
import torch

import weightsurgery as ws
from tests.builders import nudged, save, weights


def model(seed, width):
    layers = weights(seed, {f"block.{index}.weight": (width, 12) for index in range(4)})
    return layers | {f"block.{index}.norm": torch.full((12,), 1 + seed / 10) for index in range(4)}


def test_equal_vectors_beside_matrices_of_other_shapes_prove_nothing(cli):
    save("a.safetensors", model(0, 20)), save("b.safetensors", model(1, 16))
    found = json.loads(cli("inspect a.safetensors b.safetensors --include block.1.* --json").stdout)
    assert (found["verdict"], found["median_cosine"], found["next_command"]) == (None, None, None)
    assert "1 of the 1 selected matrices that both have differ in shape" in found["summary"]
    assert "related" not in cli("inspect a.safetensors b.safetensors --include block.1.* --html page.html").stdout


def test_one_shared_matrix_does_not_speak_for_another_architecture():
    shared = weights(5, {"stem.weight": (30, 12)})
    report = ws.inspect(model(0, 20) | shared, model(1, 16) | shared)
    assert report.verdict is None and report.next_command.startswith("ws refine")


@pytest.mark.parametrize(("include", "word"), [("*.norm", "no selected matrices in common"), ("empty", "zero")])
def test_a_selection_without_evidence(include, word):
    source = model(0, 20) | {"empty": torch.zeros(6, 4)}
    report = ws.inspect(source, source, include=[include])
    assert report.verdict is None and word in report.summary


def test_a_head_of_another_shape_leaves_the_verdict_standing():
    source = model(0, 20)
    report = ws.inspect(source | weights(1, {"head": (3, 12)}), nudged(source, 1) | weights(2, {"head": (5, 12)}))
    assert report.verdict == "related" and "Another 1 could not be compared" in report.summary
