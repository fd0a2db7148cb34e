"""Configs and the other files beside the weights."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig

import weightsurgery as ws
from tests.builders import assert_same, both_ways, load, move, nudged, save_folder, summed, weights


@both_ways
def test_side_files_merge_three_ways(way):
    base = {"eos_token_id": 1, "max_position_embeddings": 100, "both": 0, "text_config": {"a": 0, "b": 0}, "gone": 1}
    code = {"auto_map": {"AutoModel": "code.Model", "AutoConfig": "other.Config"}}
    base |= code
    tuned = base | {"eos_token_id": 2, "both": 1, "text_config": {"a": 1, "b": 0}, "_name_or_path": "/home/me/secret"}
    target = base | {"max_position_embeddings": 900, "both": 2, "text_config": {"a": 0, "b": 1}}
    del tuned["gone"]
    save_folder("src", weights(), files={"config.json": base, "code.py": "0", "other.py": "0"})
    save_folder(
        "tgt",
        nudged(weights(), 1),
        files={"config.json": target, "code.py": "0", "other.py": "2", "onnx/model.onnx": ""},
    )
    extra = {"generation_config.json": {"top_k": 3}, "trainer_state.json": {}, "README.md": "mine"}
    save_folder("tuned", nudged(weights(), 2), files={"config.json": tuned, "code.py": "1", "other.py": "1", **extra})
    notes = " ".join(move(way).notes)
    expected = {"eos_token_id": 2, "max_position_embeddings": 900, "both": 2, "text_config": {"a": 1, "b": 1}}
    assert json.loads(Path("out/config.json").read_text()) == expected | code
    assert (Path("out/code.py").read_text(), Path("out/other.py").read_text()) == ("1", "2")
    assert {p.name for p in Path("out").iterdir()} == {
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "code.py",
        "other.py",
    }
    assert "both in config.json" in notes and "other.py" in notes
    assert not any(b"secret" in path.read_bytes() for path in Path().glob("*.safetensors"))


def test_the_targets_rope_survives_a_fine_tune_saved_by_newer_transformers():
    base = {"model_type": "llama", "rope_theta": 1e4, "rope_scaling": None}
    resaved = {"model_type": "llama", "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}}
    for seed, (name, config) in enumerate({"src": base, "tgt": base | {"rope_theta": 5e5}, "tuned": resaved}.items()):
        save_folder(name, nudged(weights(), seed), files={"config.json": config})
    assert not move("tuned").notes
    assert AutoConfig.from_pretrained("out").rope_parameters["rope_theta"] == 5e5


def classifier(name, seed, labels, **settings):
    state = nudged(weights() | weights(shapes={"classifier.weight": (2, 16)}), seed)
    return save_folder(name, state, files={"config.json": {"id2label": dict(enumerate(labels)), **settings}})


def test_labels_stay_with_their_head():
    classifier("src", 0, "ab"), classifier("tgt", 1, "ab", rope_theta=5e5), classifier("tuned", 2, "yz")
    ws.analogy(source="src", target="tgt", tuned="tuned", exclude="classifier.*", out="out")
    assert json.loads(Path("out/config.json").read_text())["id2label"] == {"0": "a", "1": "b"}
    with pytest.raises(ws.SurgeryError, match="different labels"):
        ws.merge(["tgt", "tuned"], method="linear")
    ws.merge(["tgt", "src"], method="slerp", out="peers")
    assert json.loads(Path("peers/config.json").read_text())["rope_theta"] == 5e5


@both_ways
def test_a_sentence_transformers_dense_module_is_computed_on(way):
    dense = [nudged(weights(shapes={"linear.weight": (4, 6)}), seed) for seed in range(3)]
    for seed, name in enumerate(("src", "tgt", "tuned")):
        save_folder(name, nudged(weights(), seed), 2, {"modules.json": [{"path": ""}, {"path": "2_Dense"}]})
        save_folder(f"{name}/2_Dense", dense[seed], files={"config.json": {}})
    move(way)
    assert_same(load("out/2_Dense"), summed(*dense), 1e-6)
    assert load("out").keys() == weights().keys() and Path("out/2_Dense/config.json").exists()


def test_an_emitted_adapter_keeps_the_config_for_ws_apply():
    classifier("src", 0, "ab"), classifier("tuned", 2, "yz")
    assert "PEFT does not load" in ws.extract(base="src", tuned="tuned", emit="peft", out="adapter").notes[0]
    ws.apply("adapter", base="src", out="out")
    assert json.loads(Path("out/config.json").read_text())["id2label"] == {"0": "y", "1": "z"}
