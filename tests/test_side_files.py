"""Configs, tokenizers and the embedding rows that follow them."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import weightsurgery as ws
from tests.builders import assert_same, load, nudged, save_folder, shaken, summed, tiny_llama, weights, word_tokenizer

WORDS = [f"w{index}" for index in range(30)]
both_ways = pytest.mark.parametrize("way", ["tuned", "extracted", "emitted"])


def move(way, operation=ws.analogy):
    finetune = {"residual": ws.extract(base="src", tuned="tuned").out} if way == "extracted" else {"tuned": "tuned"}
    if way != "emitted":
        return operation(source="src", target="tgt", out="out", **finetune)
    summary = operation(source="src", target="tgt", emit="residual", out="moved.safetensors", **finetune)
    ws.apply("moved.safetensors", base="tgt", out="out")
    return summary


@both_ways
def test_side_files_merge_three_ways(way):
    base = {"eos_token_id": 1, "max_position_embeddings": 100, "both": 0, "text_config": {"a": 0, "b": 0}, "gone": 1}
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
    assert json.loads(Path("out/config.json").read_text()) == expected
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


def write_model(name, model, words=WORDS, added=(), rows=None, template=None, end=None):
    """Saves a model with its tokenizer, and returns each token's embedding and output rows."""
    tokenizer = word_tokenizer(words, added, eos_token=words[2])
    tokenizer.chat_template = template
    model.resize_token_embeddings(rows or len(tokenizer), mean_resizing=False)
    if end:
        tokenizer.eos_token = end
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(end)
    model.save_pretrained(name), tokenizer.save_pretrained(name)
    return rows_by_token(name)


def rows_by_token(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    tables = torch.cat([model.get_input_embeddings().weight, model.lm_head.weight], 1).detach()
    return {token: tables[index] for token, index in AutoTokenizer.from_pretrained(folder).get_vocab().items()}


@both_ways
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("source_rows", "target", "tuned"),
    [
        (30, {}, {"added": ["<a>", "<b>"], "end": "<b>"}),
        (30, {"added": ["<t>"]}, {}),
        (30, {"added": ["<t>", "<a>"]}, {"added": ["<a>", "<b>"], "end": "<b>"}),
        (30, {"rows": 48}, {"added": ["<a>"], "rows": 32}),
        (40, {"added": ["<t>"], "rows": 40}, {"added": ["<a>"], "rows": 40, "end": "<a>"}),
        (30, {"words": [*WORDS[:28], "w29", "w28"]}, {"added": ["<a>"]}),
    ],
)
def test_rows_are_matched_by_token(way, tied, source_rows, target, tuned):
    model = tiny_llama(vocab_size=source_rows, tie_word_embeddings=tied)
    new, trained = (
        write_model("tgt", shaken(model, 1), **target),
        write_model("tuned", shaken(model, 2), template="T", **tuned),
    )
    old = write_model("src", model, rows=source_rows)
    move(way)
    found = rows_by_token("out")
    assert found.keys() == new.keys() | trained.keys()
    for token, row in found.items():
        expected = new[token] + trained[token] - old[token] if token in old else trained.get(token, new.get(token))
        torch.testing.assert_close(row, expected, msg=token)
    tokenizer, config = AutoTokenizer.from_pretrained("out"), AutoConfig.from_pretrained("out")
    assert tokenizer.chat_template == "T" and tokenizer.eos_token == tuned.get("end", "w2")
    assert config.eos_token_id == tokenizer.eos_token_id and config.vocab_size >= target.get("rows", 0)


def test_teleport_turns_an_embedding_with_added_tokens():
    model = tiny_llama()
    trained = write_model("tuned", shaken(model, 2), added=["<a>"])
    write_model("tgt", shaken(model, 1), added=["<t>"]), write_model("src", model)
    assert move("tuned", ws.teleport).distance_from_addition > 0.01
    assert torch.equal(rows_by_token("out")["<a>"], trained["<a>"])


@pytest.mark.parametrize("resized", ["tuned", "tgt"])
def test_resized_embeddings_without_tokenizers_are_an_error(resized):
    for seed, name in enumerate(("src", "tgt", "tuned")):
        model = shaken(tiny_llama(), seed)
        model.resize_token_embeddings(32 if name == resized else 30, mean_resizing=False)
        model.save_pretrained(name)
    with pytest.raises(ws.SurgeryError, match=r"\(30, 16\).*\(32, 16\).*tokenizer"):
        move("tuned")


@both_ways
def test_token_ids_follow_their_tokens_into_the_targets_order(way):
    model = tiny_llama()
    write_model("src", model), write_model("tgt", shaken(model, 1), words=[*WORDS[:28], "w29", "w28"])
    Path("tgt/generation_config.json").unlink()
    tuned = shaken(model, 2)
    tuned.config.eos_token_id = tuned.generation_config.eos_token_id = 28
    tuned.save_pretrained("tuned")
    move(way)
    assert [json.loads(Path(f"out/{name}config.json").read_text())["eos_token_id"] for name in ("", "generation_")] == [
        29,
        29,
    ]


def test_tokens_never_travel_without_their_rows():
    model = tiny_llama(tie_word_embeddings=True)
    (
        write_model("tuned", shaken(model, 2), added=["<a>"], end="<a>"),
        write_model("tgt", shaken(model, 1), added=["<t>"]),
    )
    write_model("src", model)
    for finetune in ({"tuned": "tuned"}, {"residual": ws.extract(base="src", tuned="tuned").out}):
        ws.analogy(source="src", target="tgt", **finetune, exclude="*embed_tokens*", out="out", force=True)
        assert (
            rows_by_token("out").keys() == {*WORDS, "<t>"}
            and AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == 2
        )
        with pytest.raises(ws.SurgeryError, match="whole"):
            ws.analogy(source="src", target="tgt", **finetune, copy="*embed_tokens*", dry_run=True)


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


def test_a_merge_without_a_base_loses_no_token():
    model = tiny_llama()
    own = write_model("a", shaken(model, 1), added=["<a>"])
    write_model("b", shaken(model, 2), added=["<b>"]), write_model("plain", model)
    for inputs in (["a", "plain"], ["plain", "a"]):
        ws.merge(inputs, method="linear", out="out", force=True)
        torch.testing.assert_close(rows_by_token("out")["<a>"], own["<a>"])
    with pytest.raises(ws.SurgeryError, match="tokens of their own"):
        ws.merge(["a", "b"], method="linear")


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
