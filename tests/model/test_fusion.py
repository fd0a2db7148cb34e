"""Experts and projections give the same result fused or split, layer by layer and expert by expert."""

import numpy as np
import peft
import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import (
    SMALL,
    SMALL_DECODER,
    assert_same,
    assert_same_outputs,
    load,
    model_trio,
    move,
    nudged,
    papers,
    reloaded,
    shaken,
    summed,
    tiny,
    tiny_mixture,
    train_adapter,
    trio,
    weights,
    with_adapter,
    with_state,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def stacks_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if tensor.ndim == 3}


def layers_in(family, name, stack):
    """Each expert's matrices, in float64. gpt-oss interleaves gate and up, which makes them one layer."""
    has_halves = name.endswith("gate_up_proj") and family != "gpt-oss"
    return [
        layer.double().numpy() for expert in stack for layer in expert.chunk(1 + has_halves, int(family == "llama4"))
    ]


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        *((family, fused) for family in ("qwen3", "mixtral") for fused in ("none", "src", "tgt", "tuned")),
        ("granite", "none"),
        ("llama4", "none"),
        ("gpt-oss", "none"),
    ],
)
def test_a_teleport_turns_each_expert_by_itself(family, fused):
    """By default, transformers saves the first two families one expert at a time, Mixtral as w1, w2 and w3."""
    source = tiny_mixture(family)
    models = {"src": source, "tgt": shaken(source, 1, 0.03), "tuned": shaken(source, 2)}
    for folder, model in models.items():
        model.save_pretrained(folder, save_original_format=folder != fused)
    assert fused == "none" or len({len(load(folder)) for folder in models}) == 2
    move("tuned", ws.teleport)
    assert load("out").keys() == load("tgt").keys()
    stacks = [stacks_of(model) for model in (reloaded(source, "out"), *models.values())]
    assert len(stacks[0]) == 2
    for name in stacks[0]:
        for found, *inputs in zip(*(layers_in(family, name, each[name]) for each in stacks), strict=True):
            np.testing.assert_allclose(found, papers.teleported(*inputs), atol=2e-6, err_msg=name)


@pytest.mark.parametrize("emit", ["residual", "peft"])
@pytest.mark.parametrize(
    ("family", "split"), [("qwen3", True), ("qwen3", False), ("mixtral", True), ("llama4", False), ("gpt-oss", False)]
)
def test_rank_two_keeps_a_rank_two_update_of_each_expert(family, split, emit):
    source = tiny_mixture(family)
    tuned = with_state(
        source,
        {
            name: stack + 0.01 * torch.randn(3, stack.shape[1], 2) @ torch.randn(3, 2, stack.shape[2])
            for name, stack in stacks_of(source).items()
        },
    )
    source.save_pretrained("src", save_original_format=split), tuned.save_pretrained("tuned")
    summary = ws.extract(base="src", tuned="tuned", rank=2, emit=emit)
    assert summary.kept == pytest.approx(1, abs=1e-5)
    ws.apply(summary.out, base="src", out="out")
    assert_same(reloaded(source, "out").state_dict(), tuned.state_dict(), 1e-6)


def with_experts_apart(state):
    """Llama 4's experts as quantizers store them: one by one, each layer as (outputs, inputs)."""
    apart = {name: tensor for name, tensor in state.items() if tensor.ndim != 3}
    for name in state.keys() - apart.keys():
        module, _, fused = name.rpartition(".")
        layers = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for index, expert in enumerate(state[name]):
            for layer, matrix in zip(layers, expert.T.chunk(len(layers)), strict=True):
                apart[f"{module}.{index}.{layer}.weight"] = matrix.contiguous()
    return apart


@pytest.mark.parametrize("width", [12, 16], ids=["oblong", "square"])
@pytest.mark.parametrize("side", ["source", "target", "tuned"])
def test_transposed_experts_against_separate_ones(side, width):
    states = dict(
        zip(("source", "target", "tuned"), trio(tiny_mixture("llama4", width).state_dict(), 0.01), strict=True)
    )
    found, expected = ws.analogy(**states | {side: with_experts_apart(states[side])}).state_dict, summed(**states)
    assert_same(found, with_experts_apart(expected) if side == "target" else expected, 1e-6)


def as_phi3(llama):
    """The same function, with q, k and v in `qkv_proj`, and gate and up in `gate_up_proj`."""
    state, phi3 = llama.state_dict(), tiny("Phi3ForCausalLM", **SMALL_DECODER, rms_norm_eps=llama.config.rms_norm_eps)
    for module, layers in {"self_attn": ("q", "k", "v"), "mlp": ("gate", "up")}.items():
        fused = "qkv" if module == "self_attn" else "gate_up"
        parts = [state.pop(f"model.layers.0.{module}.{layer}_proj.weight") for layer in layers]
        state[f"model.layers.0.{module}.{fused}_proj.weight"] = torch.cat(parts)
    return with_state(phi3, state)


@pytest.mark.parametrize("fused", [["src"], ["tgt"], ["tuned"], ["src", "tgt", "tuned"]], ids="+".join)
def test_phi3s_fused_projections_against_llamas(fused):
    source = tiny("LlamaForCausalLM", **SMALL_DECODER)
    models = {"src": source, "tgt": shaken(source, 1, 0.03), "tuned": shaken(source, 2)}
    for folder, model in models.items():
        (as_phi3(model) if folder in fused else model).save_pretrained(folder)
    states = [model.state_dict() for model in models.values()]
    moved = {
        name: torch.tensor(papers.teleported(*(state[name].double().numpy() for state in states))) for name in states[0]
    }
    move("tuned", ws.teleport)
    found = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert (
        found.config.model_type == ("phi3" if "tgt" in fused else "llama") and load("out").keys() == load("tgt").keys()
    )
    assert_same_outputs(found, with_state(source, moved))


@pytest.mark.parametrize("trained_on", ["llama", "phi3"])
def test_an_adapter_crosses_between_fused_and_split_projections(trained_on):
    llama = tiny("LlamaForCausalLM", **SMALL_DECODER)
    trained, base = (llama, as_phi3(llama)) if trained_on == "llama" else (as_phi3(llama), llama)
    layers = ["q_proj", "v_proj", "up_proj"] if trained_on == "llama" else ["qkv_proj", "gate_up_proj"]
    adapted = train_adapter(trained, peft.LoraConfig(r=2, target_modules=layers))
    base.save_pretrained("base")
    ws.apply("adapter", base="base", out="out")
    assert_same_outputs(reloaded(base, "out"), adapted)
    ws.apply("adapter", base="base", emit="peft", out="converted")
    assert_same_outputs(with_adapter(base, "converted"), adapted)


def test_layers_that_transformers_splits_on_loading():
    source, target, tuned = model_trio(tiny("NomicBertForMaskedLM", **SMALL))
    assert any("Wqkv" in name for name in load("src")) and not any("Wqkv" in name for name in source.state_dict())
    ws.analogy(source="src", target="tgt", tuned=tuned.state_dict(), out="out")
    assert load("out").keys() == load("tgt").keys()
    assert_same(
        reloaded(source, "out").state_dict(), summed(*(model.state_dict() for model in (source, target, tuned))), 1e-6
    )
    adapted = train_adapter(source, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    ws.apply("adapter", base="src", out="applied")
    assert_same_outputs(reloaded(source, "applied"), adapted)
    ws.extract(base="src", tuned="applied", emit="peft", rank=2, out="again")
    assert_same_outputs(with_adapter(source, "again"), adapted)


@pytest.mark.parametrize("order", ["qkv", "vkq"])
@pytest.mark.parametrize("side", ["source", "target", "tuned"])
def test_a_fused_layer_in_an_unknown_order_is_refused(side, order):
    names = {layer: f"layers.0.attention.{layer}_proj.weight" for layer in "qkv"}
    source = weights(shapes={**dict.fromkeys(names.values(), (32, 32)), "layers.0.fc.weight": (48, 32)})
    states = {"source": source, "target": nudged(source, 1), "tuned": nudged(source, 2)}
    by_head = [states[side].pop(names[layer]).view(4, 8, 32) for layer in order]
    states[side]["layers.0.attention.query_key_value.weight"] = torch.cat(by_head, 1).view(96, 32)
    with pytest.raises(ws.SurgeryError, match=r"query_key_value|[qkv]_proj"):
        ws.analogy(**states)
