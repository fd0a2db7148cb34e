"""A text-only fine-tune lands on the language model, and the output stays multimodal."""

import peft
import pytest
import transformers

import weightsurgery as ws
from tests.builders import (
    assert_same,
    assert_same_outputs,
    both_ways,
    language_model_of,
    load,
    move,
    moved_by_peft,
    reloaded,
    shaken,
    summed,
    tiny_multimodal,
    train_adapter,
    with_adapter,
    with_state,
)

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.parametrize("family", ["gemma3", "llava"])]


def assert_only_text_changed(target, expected):
    found = reloaded(target, "out")
    assert_same_outputs(found, expected)
    assert_same(found.model.vision_tower.state_dict(), target.model.vision_tower.state_dict())
    assert load("out").keys() == load("tgt").keys()
    settings = [
        transformers.AutoConfig.from_pretrained(folder).to_dict() | {"_name_or_path": ""} for folder in ("out", "tgt")
    ]
    assert settings[0] == settings[1]


@both_ways
@pytest.mark.parametrize("source_is_text", [False, True], ids=["multimodal source", "text source"])
def test_a_text_only_fine_tune(family, source_is_text, way):
    source = tiny_multimodal(family)
    text, target = language_model_of(source), shaken(source, 1)
    tuned = shaken(text, 2)
    (text if source_is_text else source).save_pretrained("src")
    target.save_pretrained("tgt"), tuned.save_pretrained("tuned")
    move(way)
    expected = summed(text.state_dict(), language_model_of(target).state_dict(), tuned.state_dict())
    assert_only_text_changed(target, with_state(text, expected))


def test_a_text_only_fine_tune_is_merged_back(family):
    base = tiny_multimodal(family)
    tuned = shaken(language_model_of(base), 2)
    base.save_pretrained("tgt"), tuned.save_pretrained("tuned")
    ws.merge(["tuned"], method="task_arithmetic", base="tgt", out="out")
    assert_only_text_changed(base, tuned)


def test_a_text_only_adapter(family):
    source, config = tiny_multimodal(family), peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"])
    text, target = language_model_of(source), shaken(source, 1)
    source.save_pretrained("src"), target.save_pretrained("tgt")
    expected = moved_by_peft(train_adapter(text, config), config, source=text, target=language_model_of(target))
    ws.analogy("adapter", source="src", target="tgt", out="out")
    assert_only_text_changed(target, expected)
    ws.analogy("adapter", source="src", target="tgt", emit="peft", out="moved")
    assert_same_outputs(with_adapter(target, "moved"), expected)
