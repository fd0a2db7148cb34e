"""Settings that moved to another file are the same settings."""

import itertools
from pathlib import Path

import pytest
import transformers

from tests.builders import both_ways, edit_json, move, nudged, read_json, save_folder, weights, word_tokenizer


def write(name, **files):
    seed = ("src", "tgt", "tuned").index(name)
    return save_folder(name, nudged(weights(), seed), files={f"{key}.json": value for key, value in files.items()})


def processor(nested, **settings):
    stated = {"image_processor_type": "ViTImageProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3} | settings
    return {"processor_config": {"image_processor": stated}} if nested else {"preprocessor_config": stated}


@both_ways
@pytest.mark.parametrize("nested", list(itertools.product([False, True], repeat=3)))
def test_an_image_processor_merges_whether_nested_or_not(way, nested):
    write("src", **processor(nested[0]))
    write("tgt", **processor(nested[1], image_mean=[0.2] * 3))
    write("tuned", **processor(nested[2], image_std=[0.1] * 3))
    move(way)
    loaded = transformers.AutoImageProcessor.from_pretrained("out")
    assert (list(loaded.image_mean), list(loaded.image_std)) == ([0.2] * 3, [0.1] * 3)


def test_a_new_generation_config_keeps_the_targets_end_token():
    write("src", config={"eos_token_id": 2}), write("tgt", config={"eos_token_id": 9})
    write("tuned", config={"eos_token_id": 2}, generation_config={"eos_token_id": 2, "top_k": 3})
    move("tuned")
    assert read_json("out/generation_config.json") == {"eos_token_id": 9, "top_k": 3}


def test_pooling_modes_merge_as_one():
    for name, mode in {"src": "mean", "tgt": "last", "tuned": "cls"}.items():
        write(name, config={f"pooling_mode_{each}": each == mode for each in ("mean", "last", "cls")})
    assert move("tuned").notes
    assert read_json("out/config.json") == read_json("tgt/config.json")


def test_a_tokenizers_changes_travel_past_the_targets_settings():
    for name in ("src", "tgt", "tuned"):
        tokenizer = word_tokenizer(["a", "b"])
        if name == "tuned":
            tokenizer.chat_template = {"default": "plain", "tool_use": "tools"}
        tokenizer.save_pretrained(write(name))
    edit_json("tgt/tokenizer_config.json", model_max_length=7)
    edit_json("tuned/tokenizer.json", normalizer={"type": "Lowercase"})
    assert not move("tuned").notes
    loaded = transformers.AutoTokenizer.from_pretrained("out")
    assert (loaded.chat_template, loaded.model_max_length) == ({"default": "plain", "tool_use": "tools"}, 7)
    assert Path("out/tokenizer.json").read_bytes() == Path("tuned/tokenizer.json").read_bytes()
