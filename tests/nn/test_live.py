"""A bank's residuals, switched on and off inside a live model."""

import copy

import pytest
import torch

import weightsurgery as ws
from tests.builders import assert_same, model_trio, reloaded, shaken, tiny_llama, tiny_mixture
from weightsurgery.nn import LiveBank


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_switching_residuals_in_a_live_model(dtype):
    source = tiny_llama(tie_word_embeddings=True)
    source.save_pretrained("src")
    bank, model = ws.Bank.init("bank", base="src"), shaken(source, 1).to(dtype)
    bank.add(shaken(source, 2).state_dict(), name="a")
    bank.add(ws.extract(base="src", tuned=shaken(source, 3).state_dict(), rank=2, include="*.mlp.*").out, name="b")
    before, live = copy.deepcopy(model.state_dict()), LiveBank(model, "bank")
    for names in (["a"], ["b"], ["a", "b"]):
        live.activate(*names)
        torch.testing.assert_close(dict(model.state_dict()), bank.build(names, target=before).state_dict)
    both = copy.deepcopy(model.state_dict())
    with live.using("b", scale=0.5):
        torch.testing.assert_close(dict(model.state_dict()), bank.build("b", target=before, scale=0.5).state_dict)
    assert_same(model.state_dict(), both)
    live.deactivate()
    assert_same(model.state_dict(), before)
    model.double()
    with pytest.raises(ws.SurgeryError, match="moved or cast"):
        live.activate("a")


def test_live_variances_stay_positive():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    bank = ws.Bank.init("bank", base=model.state_dict())
    for name in "ab":
        bank.add({"0.running_var": torch.full((2,), 0.3)}, name=name)
    LiveBank(model, "bank").activate("a", "b")
    torch.testing.assert_close(model[0].running_var, torch.full((2,), 0.09))


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "llama4"])
def test_switching_residuals_in_a_live_mixture(family):
    source, model, _ = model_trio(tiny_mixture(family))
    bank, before = ws.Bank.init("bank", base="src"), copy.deepcopy(model.state_dict())
    bank.add("tuned", name="dense")
    bank.add(ws.extract(base="src", tuned="tuned", rank=2, include="*experts*").out, name="low-rank")
    live = LiveBank(model, "bank")
    for names in (["dense"], ["low-rank"], ["dense", "low-rank"]):
        live.activate(*names)
        built = reloaded(source, bank.build(names, target="tgt").out)
        assert_same(model.state_dict(), built.state_dict(), 1e-6)
    live.deactivate()
    assert_same(model.state_dict(), before)
