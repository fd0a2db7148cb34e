"""SAMO checkpoints of format 1 still open. They are large, so each is rebuilt from its stored header."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

import weightsurgery as ws
from tests.released.disk import STORED
from tests.released.pictures import write_picture


def header_of(name):
    """The metadata, and for each tensor a list of its dtype and its lengths."""
    return json.loads((STORED / f"samo-{name}.json").read_text())


@pytest.fixture
def rebuild(tmp_path):
    """Writes the checkpoint with zeros for values, and afterwards deletes it."""
    path = tmp_path / "detector.safetensors"

    def write(name):
        header = header_of(name)
        tensors = {
            key: torch.zeros(shape, dtype=getattr(torch, dtype)) for key, (dtype, *shape) in header["tensors"].items()
        }
        save_file(tensors, path, header["metadata"])
        return path

    yield write
    path.unlink(missing_ok=True)


def test_the_experts_are_listed(rebuild):
    listed = json.loads(json.dumps(ws.list_experts(rebuild("units"))))
    assert (listed["backbone"], listed["classes"]) == ("resnet18", ["car"])
    assert (listed["stages"], listed["gate_margin"]) == (["layer2", "layer3"], 0.6)
    assert [expert["interval"] for expert in listed["experts"]] == [[0.95, 1.1], [0.01, 0.95]]
    stored_values = sum(math.prod(shape) for _, *shape in header_of("units")["tensors"].values())
    assert sum(part["values"] for part in (listed["shared"], listed["gate"], *listed["experts"])) == stored_values


@pytest.mark.parametrize("name", ["plain", "units"])
def test_the_detector_loads_and_runs(name, rebuild, tmp_path):
    from trainers.evaluation.detect import detect  # Slow to import, and needed only here.

    (boxes,) = detect(rebuild(name), [write_picture(tmp_path / "picture.png")]).values()
    assert boxes
