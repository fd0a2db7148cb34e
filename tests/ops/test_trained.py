"""Saving a live model's trained tensors onto its base."""

import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import assert_same, load, nudged, save, shaken, tiny_llama, weights
from weightsurgery.nn import SVFT, state_dict


def tiny_mixture():
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=30, num_hidden_layers=1, num_local_experts=2, **shape)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("emit", ["checkpoint", "residual"])
@pytest.mark.parametrize("build", [tiny_mixture, lambda: tiny_llama(tie_word_embeddings=True)], ids=["fused", "tied"])
def test_names_and_layouts_in_memory_go_back_as_transformers_saves_them(build, emit):
    base = build()
    trained = shaken(base, 1)
    base.save_pretrained("base"), trained.save_pretrained("expected")
    out = "out" if emit == "checkpoint" else "out.safetensors"
    ws.save_trained("base", tensors=trained.state_dict(), emit=emit, out=out)
    found = ws.open_model(out) if emit == "checkpoint" else ws.open_model("base", residual=out)
    assert_same(state_dict(found), load("expected"))


def test_a_narrow_base_is_widened_and_new_or_resized_tensors_are_taken_whole():
    base = {name: tensor.bfloat16() for name, tensor in weights().items()}
    trained = {"tall.weight": base["tall.weight"].float() + 1e-4, "wide.weight": torch.ones(3, 36)}
    trained["head.weight"] = torch.ones(2, 5)
    ws.save_trained(save("base.safetensors", base), tensors=trained, out="out.safetensors")
    assert_same(load("out.safetensors"), {name: tensor.float() for name, tensor in base.items()} | trained)


def test_training_goes_on_top_of_a_start_that_has_bands():
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Linear(9, 4))
    base = save("base.safetensors", model.state_dict())
    svft = SVFT(model)
    for band in svft.parameters():
        torch.nn.init.normal_(band, std=0.1)
    start = svft.residual()
    svft.remove(merge=True)
    expected = nudged(model.state_dict(), 1, only=["0.weight"])
    ws.save_trained(base, start=start, tensors={"0.weight": expected["0.weight"]}, out="out.safetensors")
    assert_same(load("out.safetensors"), expected, 1e-6)
