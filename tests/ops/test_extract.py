"""Extracting a fine-tune as a residual."""

from pathlib import Path

import numpy as np
import pytest
import torch

import weightsurgery as ws
from tests.builders import SHAPES, assert_same, load, nudged, save, save_folder, tuned_as, weights, with_spectrum
from weightsurgery.engine.device import Device


def test_a_band_written_with_numpy_decodes_the_same_with_torch():
    source = weights() | {"ill": with_spectrum(30, 20, np.geomspace(1, 1e-6, 20)).float()}
    ws.extract(base=source, tuned=tuned_as("svft", source), kind="svft", out="r.safetensors")
    assert "band/ill" in load("r.safetensors")
    first, second = (
        ws.apply("r.safetensors", base=source, device=device).state_dict for device in ("cpu", Device("cpu"))
    )
    assert_same(first, second, 1e-6)


@pytest.mark.parametrize("kind", ["svft", "lora"])
def test_extract_refuses_a_loss_that_was_not_asked_for(kind):
    source = weights(shapes={"w": (80, 60)})
    tuned = nudged(source, 1)
    with pytest.raises(ws.SurgeryError, match=r"off by .* of its norm"):
        ws.extract(base=source, tuned=tuned, kind=kind, out="r.safetensors")
    assert not list(Path().iterdir())
    summary = ws.extract(base=source, tuned=tuned, kind=kind, lossy=True)
    error = ws.apply(summary.residual, base=source).state_dict["w"] - tuned["w"]
    assert summary.kept == pytest.approx(
        1 - float(error.square().sum() / (tuned["w"] - source["w"]).square().sum()), abs=1e-4
    )


def test_rank_and_energy_choose_the_factors_and_a_rank_above_the_layer_is_capped():
    source = weights()
    tuned = nudged(source, 1)
    for rank, kept in ((3, None), (500, 1)):
        summary = ws.extract(base=source, tuned=tuned, rank=rank)
        squares = [torch.linalg.svdvals((tuned[name] - source[name]).flatten(1)) ** 2 for name in SHAPES]
        total = sum(float((tuned[name] - source[name]).square().sum()) for name in source)
        assert summary.kept == pytest.approx(kept or 1 - sum(float(s[rank:].sum()) for s in squares) / total, abs=1e-4)
    assert 0.8 <= ws.extract(base=source, tuned=tuned, energy=0.8).kept < 0.95


def test_a_band_is_bound_to_values_and_not_to_files(cli):
    source = {name: tensor.bfloat16() for name, tensor in weights().items()}
    wide = {name: tensor.float() for name, tensor in source.items()}
    ws.extract(base=source, tuned=tuned_as("svft", wide), kind="svft", out="bus.safetensors")
    save_folder("elsewhere", wide, 3), save("tgt.safetensors", nudged(wide, 1))
    assert (
        "distance from plain addition"
        in cli("teleport --src elsewhere --tgt tgt.safetensors --residual bus.safetensors").stdout
    )
    assert Path("tgt+bus.safetensors").exists()
