"""Checkpoints that torch pickled."""

import argparse
import os
from pathlib import Path

import pytest
import torch

import weightsurgery as ws
from tests.builders import assert_same, load, refused, summed, trio, weights


@pytest.mark.parametrize("nest", [None, "model", "state_dict"])
@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files(nest, zipped):
    source, target, tuned = trio({name: tensor.bfloat16() for name, tensor in weights().items()})
    saved = {nest: target, "epoch": 3, "args": argparse.Namespace(lr=1), "optimizer": {"state": {}}} if nest else target
    torch.save(saved, "tgt.pth", _use_new_zipfile_serialization=zipped)
    expected = ws.analogy(source=source, target=target, tuned=tuned).state_dict
    assert_same(load(ws.analogy(source=source, target="tgt.pth", tuned=tuned).out), expected)


def test_a_folder_of_torch_files_comes_out_as_safetensors():
    source, target, tuned = trio()
    Path("tgt").mkdir(), torch.save(target, "tgt/pytorch_model.bin")
    assert_same(
        load(ws.analogy(source=source, target="tgt", tuned=tuned).out / "model.safetensors"),
        summed(source, target, tuned),
    )


def test_a_pickle_never_runs_code(cli):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    trio(), torch.save({"weight": Trap()}, "trap.pt")
    refused(cli, "analogy --src src.safetensors --tuned tuned.safetensors --tgt trap.pt", "could run code")
    assert not Path("sprung").exists()
