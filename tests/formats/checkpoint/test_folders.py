"""Folders with further weights, with an adapter inside, and with very many shards."""

import resource
from pathlib import Path

import peft
import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import (
    assert_same,
    assert_same_outputs,
    both_ways,
    edit_json,
    load,
    move,
    nudged,
    read_json,
    refused,
    save,
    save_folder,
    shaken,
    snapshot,
    summed,
    tied_llama,
    tiny_llama,
    train_adapter,
    weights,
)

HEAD = weights(3, {"weight": (4, 16), "bias": (4,)})
CODEC = weights(4, {"encoder.conv.weight": (6, 5), "decoder.conv.weight": (5, 6)})
SEEDS = {"src": 0, "tgt": 1, "tuned": 2}


def moved(state):
    return summed(*(nudged(state, seed) for seed in SEEDS.values()))


@both_ways
def test_further_weights_take_part_and_keep_their_files(way):
    for name, seed in SEEDS.items():
        save_folder(name, nudged(weights(), seed), 2, {"config.json": {"model_type": "speaker"}})
        torch.save(nudged(HEAD, seed), f"{name}/colbert_linear.pt")
        save_folder(f"{name}/speech_tokenizer", nudged(CODEC, seed), 2, {"config.json": {"model_type": "codec"}})
        save_folder(f"{name}/best", weights(9), files={"config.json": {"model_type": "speaker"}})
        torch.save({f"module.{key}": tensor for key, tensor in weights(9).items()}, f"{name}/last.pt")
    save("tuned/value_head.safetensors", HEAD)
    move(way)
    assert_same(torch.load("out/colbert_linear.pt"), moved(HEAD), 1e-6)
    assert_same(load("out/speech_tokenizer"), moved(CODEC), 1e-6)
    assert_same(load("out/value_head.safetensors"), HEAD)
    for index in ("model.safetensors.index.json", "speech_tokenizer/model.safetensors.index.json"):
        assert read_json(f"out/{index}")["weight_map"] == read_json(f"tgt/{index}")["weight_map"]
    expected = {name.removeprefix("tgt/") for name in snapshot("tgt") if "best" not in name and "last" not in name}
    assert {name.removeprefix("out/") for name in snapshot("out")} == {*expected, "value_head.safetensors"}


@both_ways
def test_a_pipeline_is_its_components(way):
    index = {"_class_name": "Pipeline", "unet": ["diffusers", "UNet"], "scheduler": ["diffusers", "DDIM"]}
    for name, seed in SEEDS.items():
        save(f"{name}/unet/diffusion_pytorch_model.safetensors", nudged(weights(), seed))
        save_folder(name, weights(9), files={"model_index.json": index, "scheduler/scheduler_config.json": {}})
        Path(name, "model.safetensors").rename(f"{name}/all-in-one.safetensors")
    move(way)
    assert_same(load("out/unet"), moved(weights()), 1e-6)
    assert len(snapshot("out")) == 3 and Path("out/scheduler/scheduler_config.json").exists()


@pytest.mark.parametrize("make", [tiny_llama, tied_llama])
@pytest.mark.parametrize("role", ["tuned", "target"])
def test_an_adapter_beside_whole_weights_counts_as_in_transformers(make, role):
    base = make()
    base.save_pretrained("base"), shaken(base, 1).save_pretrained("both")
    train_adapter(shaken(base, 1), peft.LoraConfig(target_modules=["q_proj", "up_proj"]), "both")
    expected = transformers.AutoModelForCausalLM.from_pretrained("both")
    if role == "tuned":
        ws.analogy(source="base", target="base", tuned="both", out="out")
    else:
        shaken(base, 2, 1e-8).save_pretrained("tuned")
        ws.analogy(source="base", target="both", tuned="tuned", out="out", lossy=True)
    assert not list(Path("out").glob("adapter*"))
    assert_same_outputs(transformers.AutoModelForCausalLM.from_pretrained("out"), expected)


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_weights_beside_an_adapter_reach_the_base(prefix):
    base = tiny_llama()
    base.save_pretrained("base")
    train_adapter(base, peft.LoraConfig(target_modules=["q_proj"]))
    trained = nudged({"model.layers.1.mlp.up_proj.weight": base.model.layers[1].mlp.up_proj.weight.detach()}, 1)
    torch.save({prefix + name: tensor for name, tensor in trained.items()}, "adapter/non_lora_trainables.bin")
    save("adapter/value_head.safetensors", HEAD)
    torch.save(shaken(base, 3).state_dict(), "adapter/best_model.pt"), torch.save({}, "adapter/pytorch_model.bin")
    ws.apply("adapter", base="base", out="out")
    assert_same({name: load("out/model.safetensors")[name] for name in trained}, trained)
    assert_same(load("out/value_head.safetensors"), HEAD)
    assert not list(Path("out").glob("*.[bp][it]*"))
    assert load("out/model.safetensors")["model.norm.weight"].equal(base.model.norm.weight)


def test_damaged_further_weights_are_named(cli):
    for name, seed in SEEDS.items():
        torch.save(HEAD, save_folder(name, nudged(weights(), seed)) / "colbert_linear.pt")
    Path("tuned/colbert_linear.pt").write_bytes(Path("src/colbert_linear.pt").read_bytes()[:300])
    refused(cli, "analogy --src src --tgt tgt --tuned tuned", "colbert_linear.pt", "truncated")


def test_floats_beside_a_stale_quantization_config_are_floats():
    base = tiny_llama()
    base.save_pretrained("base"), shaken(base, 1).save_pretrained("tuned")
    for name in ("base", "tuned"):
        edit_json(f"{name}/config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    ws.analogy(source="base", target="base", tuned="tuned", out="out")
    assert_same_outputs(transformers.AutoModelForCausalLM.from_pretrained("out"), shaken(base, 1))


def test_the_placeholders_of_zero_3_are_named(cli):
    save("src.safetensors", weights())
    save("tuned.safetensors", nudged(weights(), 1) | {"score.weight": torch.zeros(0)})
    refused(cli, "extract --base src.safetensors --tuned tuned.safetensors", "score.weight", "ZeRO-3")


def test_more_shards_than_the_process_may_open():
    state = weights(0, {f"layers.{index}.weight": (4, 4) for index in range(300)})
    for name, seed in SEEDS.items():
        save_folder(name, nudged(state, seed), 300)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        move("tuned")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(load("out"), moved(state), 1e-6)


def test_further_weights_pass_through_an_adapter():
    base = tiny_llama()
    base.save_pretrained("base"), shaken(base, 1).save_pretrained("tuned")
    torch.save(HEAD, "base/colbert_linear.pt"), torch.save(nudged(HEAD, 1), "tuned/colbert_linear.pt")
    save("tuned/value_head.safetensors", HEAD)
    notes = ws.extract(base="base", tuned="tuned", emit="peft", rank=99, out="adapter").notes
    assert "colbert_linear.pt" in " ".join(notes)
    assert_same_outputs(peft.PeftModel.from_pretrained(tiny_llama(), "adapter").get_base_model(), shaken(base, 1))
    ws.apply("adapter", base="base", out="out")
    assert_same(torch.load("out/colbert_linear.pt"), nudged(HEAD, 1))
    assert_same(load("out/value_head.safetensors"), HEAD)
