"""NaN, overflow and rounding are named, never passed on in silence."""

import json

import pytest
import torch

import weightsurgery as ws
from tests.builders import MOVE, load, nudged, refused, save, trio, weights


@pytest.mark.parametrize("line", ["analogy", "teleport", "teleport --emit residual"])
@pytest.mark.parametrize("side", ["src", "tgt", "tuned"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_inf_are_named(cli, line, side, value):
    trio()
    state = load(f"{side}.safetensors")
    state["tall.weight"][3, 3] = value
    save(f"{side}.safetensors", state)
    refused(cli, f"{line} {MOVE}", f"tall.weight in {side}.safetensors", "NaN or Inf")


def test_float16_overflow(cli):
    for name, value in (("src", 1e4), ("tgt", 6e4), ("tuned", 3e4)):
        save(f"{name}.safetensors", {"big": torch.full((4,), value).half()})
    refused(cli, f"analogy {MOVE}", "big", "overflows float16")
    cli(f"analogy {MOVE} --dtype float32")
    assert load("out.safetensors")["big"][0] == 8e4


def test_an_update_that_rounding_erases(cli):
    source = {"w": weights(shapes={"w": (900, 700)})["w"].bfloat16().float()}
    save("src.safetensors", source), save("tgt.safetensors", {"w": source["w"].bfloat16()})
    save("tuned.safetensors", nudged(source, 1, 1e-4))
    refused(cli, f"analogy {MOVE}", "--dtype float32", "--emit residual")
    assert "rounding error: 0.00%" in cli(f"analogy {MOVE} --dtype float32").stdout
    tuned = load(save("tuned.safetensors", nudged(source, 1, 5e-3)))["w"]
    reported = json.loads(cli(f"analogy {MOVE} --force --json").stdout)["lost_to_rounding"]
    lost = (load("out.safetensors")["w"].float() - tuned).square().sum() / (tuned - source["w"]).square().sum()
    assert reported == pytest.approx(float(lost), rel=0.1)


def test_nan_in_a_source_that_is_also_the_target_is_named():
    source = weights()
    tuned, source["tall.weight"][0, 0] = nudged(source, 1), torch.nan
    with pytest.raises(ws.SurgeryError, match="NaN or Inf"):
        ws.analogy(source=source, target=source, tuned=tuned)
