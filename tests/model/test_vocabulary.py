"""Tokenizers, and the embedding rows that follow them."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import weightsurgery as ws
from tests.builders import (
    WORDS,
    assert_same,
    both_ways,
    move,
    rows_by_piece,
    rows_by_token,
    save_sentencepiece,
    shaken,
    summed,
    tiny_llama,
    write_model,
)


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


def test_a_merge_without_a_base_loses_no_token():
    model = tiny_llama()
    own = write_model("a", shaken(model, 1), added=["<a>"])
    write_model("b", shaken(model, 2), added=["<b>"]), write_model("plain", model)
    for inputs in (["a", "plain"], ["plain", "a"]):
        ws.merge(inputs, method="linear", out="out", force=True)
        torch.testing.assert_close(rows_by_token("out")["<a>"], own["<a>"])
    with pytest.raises(ws.SurgeryError, match="tokens of their own"):
        ws.merge(["a", "b"], method="linear")


def write_pieces(folder, model, added=None, symbols=()):
    model.save_pretrained(folder), save_sentencepiece(folder, added, symbols)
    return rows_by_piece(folder)


@both_ways
def test_sentencepiece_tokens_added_in_one_padding_row_are_both_kept(way):
    model = tiny_llama(vocab_size=32)
    old, new = write_pieces("src", model), write_pieces("tgt", shaken(model, 1), {"<t>": 30})
    trained = write_pieces("tuned", shaken(model, 2), {"<a>": 30})
    move(way)
    assert_same(rows_by_piece("out"), new | trained | summed(old, {piece: new[piece] for piece in old}, trained), 1e-6)


def test_a_merge_keeps_every_inputs_sentencepiece_tokens():
    model = tiny_llama(vocab_size=32)
    old = write_pieces("base", model)
    first, second = (write_pieces(name, shaken(model, seed), {f"<{name}>": 30}) for seed, name in enumerate("ab", 1))
    ws.merge(["a", "b"], method="task_arithmetic", base="base", out="out")
    assert_same(
        rows_by_piece("out"), first | second | summed(old, {piece: first[piece] for piece in old}, second), 1e-6
    )


def test_rows_follow_sentencepiece_pieces_into_the_targets_order():
    model = tiny_llama()
    old = write_pieces("src", model, symbols=["<x>", "<y>"])
    trained = write_pieces("tuned", shaken(model, 2), symbols=["<x>", "<y>"])
    new = write_pieces("tgt", shaken(model, 1), symbols=["<y>", "<x>"])
    assert list(old) != list(new)
    move("tuned")
    assert_same(rows_by_piece("out"), summed(old, new, trained), 1e-6)


def test_a_glob_cannot_give_new_tokens_to_one_table_alone():
    for name, added in {"src": (), "tuned": ("<new>",)}.items():
        write_model(name, tiny_llama(), added=added)
    with pytest.raises(ws.SurgeryError, match="Select all of these, or none"):
        ws.analogy(source="src", target="src", tuned="tuned", exclude="lm_head.*")
