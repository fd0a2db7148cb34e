"""Checkpoints that torch pickled."""

import argparse
import os
from pathlib import Path

import pytest
import torch

import weightsurgery as ws
from tests.builders import assert_same, load, nudged, prefixed, refused, summed, trio, weights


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


RAW, AVERAGED = nudged(weights(), 1), nudged(weights(), 2)


def taken(name):
    return ws.analogy(source=weights(), target=weights(), tuned=name)


@pytest.mark.parametrize(
    "saved",
    [
        {"state_dict": RAW, "state_dict_ema": AVERAGED, "best": torch.tensor(0.5)},
        {"model": RAW, "model_ema": prefixed("module.", AVERAGED) | {"n_averaged": torch.tensor(3)}},
        {"model": RAW, "ema": {"module": AVERAGED, "updates": 7}},
        {"model": RAW, "emaModel": AVERAGED},
        {"state_dict": RAW | {"model_ema." + name.replace(".", ""): each for name, each in AVERAGED.items()}},
        {"params": RAW, "params_ema": AVERAGED},
        {"state_dict": AVERAGED, "ema_state_dict": prefixed("module.", RAW) | {"steps": torch.tensor(3)}},
        {"run": {"generator": AVERAGED}, "optimizer_g": {"state": {0: {"exp_avg": torch.ones(2)}}}, "ema": None},
    ],
    ids=["timm", "torchvision", "rt-detr", "camel", "ldm", "basicsr", "mmengine", "nested"],
)
def test_the_averaged_or_only_weights_are_taken(saved):
    torch.save(saved, "tuned.pth")
    assert_same(taken("tuned.pth").state_dict, AVERAGED)


def test_a_key_picks_other_weights():
    torch.save({"model": RAW, "ema": AVERAGED}, "tuned.pth")
    assert "tuned.pth:model" in " ".join(taken("tuned.pth").notes)
    assert_same(taken("tuned.pth:model").state_dict, RAW)
    with pytest.raises(ws.SurgeryError, match="model, ema"):
        taken("tuned.pth:raw")


@pytest.mark.parametrize(
    "saved", [{"student": RAW, "teacher": AVERAGED}, {"model": RAW, "ema": {"shadow_params": [*AVERAGED.values()]}}]
)
def test_an_unclear_choice_is_the_users(saved):
    torch.save(saved, "tuned.pth")
    with pytest.raises(ws.SurgeryError, match=r"tuned\.pth:KEY"):
        taken("tuned.pth")
