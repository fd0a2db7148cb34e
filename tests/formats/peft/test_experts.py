"""Adapters on a mixture's fused experts (`target_parameters`), in and out, against the live PEFT model."""

import peft
import pytest
import torch

import weightsurgery as ws
from tests.builders import (
    assert_same_outputs,
    edit_json,
    load,
    model_trio,
    moved_by_peft,
    read_json,
    reloaded,
    save,
    tiny_mixture,
    train_adapter,
    with_adapter,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
every_family = pytest.mark.parametrize("family", ["qwen3", "mixtral", "llama4", "gpt-oss"])
# With a square matrix alone, no shape tells its inputs from its outputs.
every_shape = pytest.mark.parametrize(
    ("width", "parameters"),
    [(12, BOTH), (16, BOTH[1:]), (8, BOTH[:1])],
    ids=["oblong", "square down", "square gate_up"],
)


def on_experts(parameters):
    return peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], target_parameters=parameters)


@every_shape
@every_family
def test_an_adapter_goes_in_and_out(family, width, parameters):
    (source, target, _), config = model_trio(tiny_mixture(family, width)), on_experts(parameters)
    expected = moved_by_peft(train_adapter(source, config), config, source=source, target=target)
    ws.analogy("adapter", source="src", target="tgt", out="out")
    assert load("out").keys() == load("tgt").keys()
    assert_same_outputs(reloaded(target, "out"), expected)
    ws.analogy("adapter", source="src", target="tgt", emit="peft", out="moved")
    assert_same_outputs(with_adapter(target, "moved"), expected)
    assert {name: t.shape for name, t in load("moved").items()} == {
        name: t.shape for name, t in load("adapter").items()
    }


@every_family
def test_a_full_fine_tune_goes_out_as_an_adapter(family):
    source, _, tuned = model_trio(tiny_mixture(family))
    assert ws.extract(base="src", tuned="tuned", emit="peft", rank=64, out="adapter").kept == pytest.approx(1)
    assert len(read_json("adapter/adapter_config.json")["target_parameters"]) >= 2
    assert_same_outputs(with_adapter(source, "adapter"), tuned)


@every_shape
def test_peft_0_18_swapped_the_sides(width, parameters):
    source = tiny_mixture("qwen3", width)
    source.save_pretrained("src")
    adapted, stored = train_adapter(source, on_experts(parameters)), load("adapter")
    for name in [name for name in stored if "experts" in name and "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        down, up = stored[name].unflatten(0, (3, 2)), stored[other].unflatten(1, (2, 3))
        stored[name] = torch.einsum("ore->ero", up).flatten(0, 1)
        stored[other] = torch.einsum("eri->ire", down).flatten(1)
    save("adapter/adapter_model.safetensors", stored)
    edit_json("adapter/adapter_config.json", peft_version="0.18.1")
    ws.apply("adapter", base="src", out="out")
    assert_same_outputs(reloaded(source, "out"), adapted)
