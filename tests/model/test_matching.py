"""Inputs that name their tensors differently."""

import pytest

import weightsurgery as ws
from tests.builders import MOVE, assert_same, load, nudged, prefixed, save, shaken, summed, tiny_vit, trio, weights
from weightsurgery.model.families import transformers as family


@pytest.mark.parametrize(
    "prefix", ["module.", "model.", "_orig_mod.", "base_model.model.", "transformer.", "module.bert."]
)
@pytest.mark.parametrize("side", ["source", "target", "tuned"])
def test_a_prefix_on_one_side(prefix, side):
    states = dict(zip(("source", "target", "tuned"), trio(), strict=True))
    summary = ws.analogy(**states | {side: prefixed(prefix, states[side])})
    assert_same(summary.state_dict, prefixed(prefix if side == "target" else "", summed(**states)))
    assert prefix in summary.notes[0]


def test_a_different_prefix_on_every_side():
    source, target, tuned = trio()
    result = ws.analogy(
        source=prefixed("model.", source), target=prefixed("transformer.", target), tuned=prefixed("module.", tuned)
    )
    assert_same(result.state_dict, prefixed("transformer.", summed(source, target, tuned)))


def test_a_prefix_is_never_guessed():
    both = prefixed("encoder.", weights()) | prefixed("decoder.", weights(1))
    with pytest.raises(ws.SurgeryError, match="equally well"):
        ws.extract(base=both, tuned=nudged(weights(), 2))
    with pytest.raises(ws.SurgeryError, match="No tensor"):
        ws.extract(base=prefixed("decoder.", weights()), tuned=prefixed("encoder.", nudged(weights(), 2)))


def test_names_that_transformers_changes_in_memory(monkeypatch):
    source = tiny_vit()
    target, tuned = shaken(source, 1), shaken(source, 2)
    source.save_pretrained("src"), target.save_pretrained("tgt")
    assert load("src").keys() != tuned.state_dict().keys()
    ws.analogy(source="src", target="tgt", tuned=tuned.state_dict(), out="out")
    assert load("out").keys() == load("tgt").keys()
    expected = summed(source.state_dict(), target.state_dict(), tuned.state_dict())
    assert_same(type(source).from_pretrained("out").state_dict(), expected)
    monkeypatch.setattr(family, "is_installed", lambda: False)
    with pytest.raises(ws.SurgeryError, match="--rename"):
        ws.analogy(source="src", target="tgt", tuned=tuned.state_dict(), out="without")


def test_rename(cli):
    source, target, tuned = trio()
    save("tuned.safetensors", {name.replace("wide.", "broad."): tensor for name, tensor in tuned.items()})
    assert "seems to be wide.weight" in cli(f"analogy {MOVE}", fails=True)
    assert "changes nothing" in cli(f"analogy {MOVE} --rename braod=wide", fails=True)
    cli(f"analogy {MOVE} --rename broad=wide")
    assert_same(load("out.safetensors"), summed(source, target, tuned))


def test_no_match_no_home_and_no_change_are_errors(cli):
    source, target, tuned = trio()
    save("tgt.safetensors", {name.replace("wide", "wider"): tensor for name, tensor in target.items()})
    assert "nearest: wider.weight" in cli(f"analogy {MOVE}", fails=True)
    save("tuned.safetensors", {name.replace(".", "_"): tensor for name, tensor in tuned.items()})
    assert "nearest are" in cli(f"analogy {MOVE}", fails=True)
    for same in (source, {name: tensor.bfloat16() for name, tensor in source.items()}):
        save("tuned.safetensors", same)
        assert "would equal the target" in cli(f"analogy {MOVE}", fails=True)
