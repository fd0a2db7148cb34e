"""Settings are compared as a loader sees them, so a config that was only respelt has not changed."""

import pytest
import transformers

from tests.builders import (
    SMALL,
    assert_same,
    both_ways,
    model_trio,
    move,
    nudged,
    read_json,
    reloaded,
    save_folder,
    summed,
    tiny_bert,
    tiny_llama,
    weights,
)

LLAMA = SMALL | {"model_type": "llama"}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 16}
# A config as it was published, and what the target changed in it.
PUBLISHED = {
    "flat against nested": (
        SMALL
        | {
            "model_type": "qwen2_5_vl",
            "num_key_value_heads": 1,
            "vision_config": VISION,
            "max_position_embeddings": 100,
            "rope_theta": 1e6,
            "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]},
        },
        {"rope_theta": 5e6, "max_position_embeddings": 900, "eos_token_id": 9},
    ),
    "renamed keys": (
        LLAMA | {"torch_dtype": "float32", "rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 8.0}},
    ),
    "aliased keys": (
        {
            "model_type": "gpt2",
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": 100,
        },
        {"max_position_embeddings": 900},
    ),
    "defaults spelt out": (LLAMA, {"max_position_embeddings": 900, "rms_norm_eps": 1e-3, "rope_theta": 5e5}),
}


def loaded(folder):
    return transformers.AutoConfig.from_pretrained(folder)


def settings(config):
    return config.to_dict() | {"_name_or_path": ""}


@pytest.mark.parametrize("way", ["tuned", "extracted"])
@pytest.mark.parametrize("changes_a_setting", [False, True], ids=["only respelt", "and changed"])
@pytest.mark.parametrize("case", PUBLISHED)
def test_saving_a_config_again_undoes_nothing_of_the_targets(case, changes_a_setting, way):
    published, own = PUBLISHED[case]
    for seed, (folder, config) in enumerate({"src": published, "tgt": published | own, "tuned": published}.items()):
        save_folder(folder, nudged(weights(), seed), files={"config.json": config})
    tuned, expected = loaded("tuned"), loaded("tgt")
    if changes_a_setting:
        tuned.get_text_config().pad_token_id = expected.get_text_config().pad_token_id = 7
    tuned.save_pretrained("tuned")
    assert read_json("tuned/config.json").keys() != published.keys()
    notes = move(way).notes
    assert settings(loaded("out")) == settings(expected)
    assert not notes


@both_ways
@pytest.mark.parametrize("build", [tiny_llama, tiny_bert])
def test_a_headless_fine_tune_leaves_the_architecture(build, way):
    source, target, tuned = model_trio(build())
    tuned.base_model.save_pretrained("tuned")
    assert read_json("tuned/config.json")["architectures"] != [type(source).__name__]
    move(way)
    assert read_json("out/config.json") == read_json("tgt/config.json")
    bodies = (model.base_model.state_dict() for model in (source, target, tuned))
    assert_same(reloaded(source, "out").base_model.state_dict(), summed(*bodies), 1e-6)
