"""Inputs that change under a run, and reads that are too long for one call."""

import os
from pathlib import Path

import pytest
import torch

import weightsurgery as ws
from tests.builders import assert_same, load, summed, trio
from weightsurgery.tensors import files


@pytest.mark.parametrize("held", [0, 10**6])
@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.pt"])
def test_an_input_that_is_overwritten_stops_the_run(monkeypatch, name, held):
    monkeypatch.setattr(files, "_MOST_HELD", held)
    torch.save(trio()[2], "tuned.pt")
    os.utime(name, (1, 1))
    tuned = ws.open_model(name)
    with Path(name).open("r+b") as file:
        file.seek(Path(name).stat().st_size // 2 // 4 * 4)
        file.write(bytes(16))
    with pytest.raises(ws.SurgeryError, match=f"{name} changed"):
        ws.analogy(source="src.safetensors", target="tgt.safetensors", tuned=tuned, out="out.safetensors")
    assert not Path("out.safetensors").exists()


def test_long_ranges_take_several_calls(monkeypatch):
    read, lengths = os.preadv, []
    monkeypatch.setattr(files, "LONGEST_CALL", 100)
    monkeypatch.setattr(os, "preadv", lambda file, parts, at: lengths.append(len(parts[0])) or read(file, parts, at))
    states = trio()
    out = ws.analogy(source="src.safetensors", target="tgt.safetensors", tuned="tuned.safetensors").out
    assert_same(load(out), summed(*states))
    assert max(lengths) == 100
