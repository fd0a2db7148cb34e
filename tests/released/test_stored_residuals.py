"""Residual files and adapters that the release wrote still open, and mean what they meant."""

import json

import pytest
import torch

import weightsurgery as ws
from tests.released.adapters import ADAPTERS
from tests.released.checks import assert_model
from tests.released.disk import STORED, read_metadata, read_model, residual_entries, stored_residual
from tests.released.equations import adapter_contents, added, residual_updates, teleported
from tests.released.models import EMBEDDING, HEAD, MODELS, WORDS

# Each dense residual, with its base and the fine-tune that it gives back.
DENSE = {
    "dense": ("net.safetensors", "net-tuned.safetensors"),
    "dense-bf16": ("bf16.safetensors", "bf16-tuned.safetensors"),
    "new": ("net.safetensors", "net-extra-layer.safetensors"),
    "replace": ("net.safetensors", "net-wide-head.safetensors"),
    "added-tokens": ("llama", "llama-chat"),
    "untied": ("tied", "tied-untied"),
    "tied-twice": ("twice", "twice-tuned"),
    "class-bus": ("detr", "detr-bus"),
    "class-van": ("detr", "detr-van"),
    "fused-dense": ("fused", "fused-tuned"),
    "split-dense": ("split", "split-tuned"),
}
# Each residual of bands or factors, with its base.
COMPRESSED = {
    "band": "net.safetensors",
    "lowrank": "net.safetensors",
    "convolution-band": "cnn.safetensors",
    "fused-lowrank": "fused",
    "fused-band": "fused",
    "split-lowrank": "split",
    "split-band": "split",
}
# Each residual that was made from a PEFT adapter, with its base and that adapter.
FROM_ADAPTERS = {
    "lowrank-adapter": ("net.safetensors", "net-lora"),
    "lowrank-conv1d": ("gpt.safetensors", "gpt-lora"),
    "lowrank-embedding": ("llama", "llama-lora"),
}


def test_the_stored_files_use_every_part_of_the_format():
    paths = list((STORED / "residuals").iterdir())
    assert {path.stem for path in paths} == {*DENSE, *COMPRESSED, *FROM_ADAPTERS, "batchnorm"}
    entries = [entry for path in paths for entry in residual_entries(path).values()]
    assert {entry["kind"] for entry in entries} == {"band", "lowrank", "dense", "new", "replace"}
    layouts = {entry.get("adapter", {}).get("layout") for entry in entries if entry["kind"] == "lowrank"}
    assert layouts == {None, "linear", "transposed", "embedding"}
    parts = {name.partition("/")[0] for path in paths for name in read_model(path).tensors}
    assert parts >= {"exact_at", "exact", "rows", "row_ids", "before", "after"}
    assert json.loads(read_metadata(stored_residual("untied"))["weightsurgery"])["residual"]["untied"] == {
        HEAD: EMBEDDING
    }


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_residual_gives_back_its_fine_tune_exactly(name, inputs):
    base, tuned = DENSE[name]
    out = ws.apply(stored_residual(name), base=inputs / base, out="out").out
    assert_model(out, MODELS[tuned].tensors, MODELS[tuned].files)


@pytest.mark.parametrize("scale", [1, -0.5])
@pytest.mark.parametrize("name", COMPRESSED)
def test_bands_and_factors_add_what_the_format_says(name, scale, inputs):
    base = MODELS[COMPRESSED[name]]
    updates = {key: scale * update for key, update in residual_updates(stored_residual(name), base.tensors).items()}
    out = ws.apply(ws.load_residual(stored_residual(name)), base=inputs / COMPRESSED[name], scale=scale, out="out").out
    assert_model(out, added(base.tensors, updates), base.files, tolerance=1e-6)


@pytest.mark.parametrize("name", FROM_ADAPTERS)
def test_a_residual_of_an_adapter_applies_and_becomes_that_adapter_again(name, inputs):
    base, adapter = FROM_ADAPTERS[name]
    updates, ranks, _ = adapter_contents(ADAPTERS[adapter])
    out = ws.apply(stored_residual(name), base=inputs / base, out="out").out
    assert_model(out, added(MODELS[base].tensors, updates), MODELS[base].files, tolerance=1e-6)

    emitted = ws.apply(stored_residual(name), base=inputs / base, emit="peft", out="adapter").out
    emitted_updates, emitted_ranks, _ = adapter_contents(read_model(emitted))
    assert emitted_ranks == ranks
    torch.testing.assert_close(emitted_updates, updates, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["dense", "band", "lowrank", "lowrank-adapter"])
def test_a_residual_teleports(name, inputs):
    source, target = MODELS["net.safetensors"].tensors, MODELS["net-target.safetensors"].tensors
    updates = {
        key: teleported(update, source=source[key], target=target[key])
        for key, update in residual_updates(stored_residual(name), source).items()
    }
    out = ws.teleport(
        stored_residual(name), source=inputs / "net.safetensors", target=inputs / "net-target.safetensors", out="out"
    ).out
    assert_model(out, added(target, updates), tolerance=1e-5)


@pytest.mark.parametrize("name", ["dense", "band", "lowrank"])
def test_a_residual_refuses_another_source(name, inputs):
    with pytest.raises(ws.SurgeryError, match=r"blocks\.\d"):
        ws.apply(stored_residual(name), base=inputs / "net-target.safetensors", out="out")


def test_a_variance_moves_by_its_ratio_and_a_counter_stays(inputs):
    source, target, tuned = (MODELS[f"cnn{role}.safetensors"].tensors for role in ("", "-target", "-tuned"))
    expected = {name: target[name] + (tuned[name] - source[name]) for name in target}
    expected["bn.running_var"] = target["bn.running_var"] * tuned["bn.running_var"] / source["bn.running_var"]
    expected["bn.num_batches_tracked"] = target["bn.num_batches_tracked"]
    out = ws.analogy(
        stored_residual("batchnorm"),
        source=inputs / "cnn.safetensors",
        target=inputs / "cnn-target.safetensors",
        out="out",
    ).out
    assert_model(out, expected, tolerance=1e-6)


def test_added_rows_follow_their_tokens_into_a_target_with_tokens_of_its_own(inputs):
    out = ws.analogy(
        stored_residual("added-tokens"), source=inputs / "llama", target=inputs / "llama-target-tools", out="out"
    )
    found, tuned, target = read_model(out.out), MODELS["llama-chat"], MODELS["llama-target-tools"]
    ids = {token["content"]: token["id"] for token in found.files["tokenizer.json"]["added_tokens"]}
    assert ids == {"<tool>": 12, "<end>": 13, "<user>": 14}
    assert found.files["config.json"]["vocab_size"] == 15
    assert found.files["tokenizer_config.json"]["chat_template"] == tuned.files["chat_template.jinja"]
    for name in (EMBEDDING, HEAD):
        expected = torch.stack([target.tensors[name][12], tuned.tensors[name][13], tuned.tensors[name][12]])
        assert torch.equal(found.tensors[name][len(WORDS) :], expected), name


@pytest.mark.parametrize("source", ["twice", "tied"])
@pytest.mark.parametrize("target", ["twice-target", "tied-target"])
def test_a_tied_tensor_that_was_stored_twice_changes_once(source, target, inputs):
    base, tuned = MODELS["twice"].tensors, MODELS["twice-tuned"].tensors
    expected = {name: tensor + (tuned[name] - base[name]) for name, tensor in MODELS[target].tensors.items()}
    out = ws.analogy(stored_residual("tied-twice"), source=inputs / source, target=inputs / target, out="out").out
    assert_model(out, expected, MODELS[target].files, tolerance=1e-6)


def test_two_classes_that_claimed_one_row_get_a_row_each(inputs):
    residuals = [stored_residual("class-bus"), stored_residual("class-van")]
    found = read_model(ws.merge(residuals, method="task_arithmetic", base=inputs / "detr", out="out").out)
    assert found.files["config.json"]["id2label"] == {"0": "person", "1": "car", "2": "bus", "3": "van"}
    assert found.files["config.json"]["learnt_rows"] == [2, 3]
    for name in ("class_labels_classifier.weight", "class_labels_classifier.bias"):
        expected = MODELS["detr-bus"].tensors[name].clone()
        expected[3] = MODELS["detr-van"].tensors[name][2]
        torch.testing.assert_close(found.tensors[name], expected, rtol=0, atol=1e-6)


def test_an_emitted_adapter_restores_the_weights_and_the_config(inputs):
    tuned = MODELS["llama-long"]
    out = ws.apply(STORED / "adapter", base=inputs / "llama", out="out").out
    assert_model(out, tuned.tensors, tuned.files, tolerance=1e-6)
