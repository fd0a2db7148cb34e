"""Adapters that train one or both ends of a tied embedding, against the live PEFT model."""

import subprocess
import sys
from itertools import product

import peft
import pytest
import torch

import weightsurgery as ws
from tests.builders import (
    WORDS,
    assert_same_outputs,
    moved_by_peft,
    read_json,
    reloaded,
    shaken,
    tied_llama,
    tiny_bart,
    tiny_bert,
    tiny_llama,
    tiny_t5,
    train_adapter,
    with_adapter,
    word_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# How to build each, and what it calls a plain layer, its embedding and its head.
MODELS = {
    "llama": (tied_llama, "q_proj", "embed_tokens", "lm_head"),
    "bart": (tiny_bart, "q_proj", "embed_tokens", "lm_head"),
    "bert": (tiny_bert, "query", "word_embeddings", "decoder"),
    "t5": (tiny_t5, "q", "embed_tokens", "lm_head"),
}
CASES = ["head saved", "embedding saved", "saved and kept tied", "lora on head", "lora on embedding"]
# PEFT puts a Linear in the place of these models' other embeddings, and cannot run what it made.
BROKEN_IN_PEFT = [("bart", "saved and kept tied"), ("t5", "saved and kept tied")]


def adapter_config(case, layer, embedding, head):
    settings = {
        "head saved": {"target_modules": [layer], "modules_to_save": [head]},
        "embedding saved": {"target_modules": [layer], "modules_to_save": [embedding]},
        "saved and kept tied": {"target_modules": [layer], "modules_to_save": [embedding], "ensure_weight_tying": True},
        "lora on head": {"target_modules": [head]},
        "lora on embedding": {"target_modules": [embedding]},
    }[case]
    return peft.LoraConfig(r=2, lora_alpha=3, **settings)


def siblings(source):
    target = shaken(source, 1)
    source.save_pretrained("src"), target.save_pretrained("tgt")
    return source, target


def prepare(family, case, scale):
    """Saves `src`, `tgt` and `adapter`. Returns the source, the target, and the live model of the moved adapter."""
    build, *names = MODELS[family]
    (source, target), config = siblings(build()), adapter_config(case, *names)
    adapted = train_adapter(source, config, amount=0.005)
    return source, target, moved_by_peft(adapted, config, source=source, target=target, scale=scale)


def is_tied(model):
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    return model.get_output_embeddings().weight is reader.get_input_embeddings().weight


@pytest.mark.parametrize(("family", "case"), [pair for pair in product(MODELS, CASES) if pair not in BROKEN_IN_PEFT])
def test_moved_to_a_sibling_and_scaled(family, case):
    _, target, expected = prepare(family, case, 0.5)
    ws.analogy("adapter", source="src", target="tgt", scale=0.5, out="out")
    found = reloaded(target, "out")
    assert_same_outputs(found, expected)
    # In BERT, PEFT leaves the head with the old weight in spite of `ensure_weight_tying`.
    assert is_tied(found) == ((family, case) == ("llama", "saved and kept tied"))
    if family != "t5" and not is_tied(found):  # In T5, that setting also scales the logits.
        assert read_json("out/config.json")["tie_word_embeddings"] is False


@pytest.mark.parametrize("route", ["extracted", "emitted residual", "merged", "emitted adapter"])
@pytest.mark.parametrize(
    ("family", "case"),
    [
        *(("llama", case) for case in CASES),
        ("bart", "lora on embedding"),
        ("bert", "head saved"),
        ("t5", "lora on head"),
    ],
)
def test_every_route_gives_the_same_model(family, case, route):
    _, target, expected = prepare(family, case, 0.5)
    moving = {"source": "src", "target": "tgt", "scale": 0.5}
    if route == "emitted adapter":
        ws.analogy("adapter", **moving, emit="peft", out="moved")
        assert_same_outputs(with_adapter(target, "moved"), expected)
        ws.apply("moved", base="tgt", out="out")
    elif route == "emitted residual":
        ws.apply(ws.analogy("adapter", **moving, emit="residual").out, base="tgt", out="out")
    elif route == "extracted":
        ws.analogy(ws.extract(base="src", tuned="adapter").out, **moving, out="out")
    else:
        ws.merge(["tgt", "adapter"], method="task_arithmetic", base="src", weights=[1, 0.5], out="out")
    assert_same_outputs(reloaded(target, "out"), expected)


def test_untying_a_plain_decoder_needs_no_transformers():
    _, target, expected = prepare("llama", "head saved", 1)
    script = (
        "import sys; sys.modules['transformers'] = sys.modules['torch'] = None; import weightsurgery as ws; "
        "ws.analogy('adapter', source='src', target='tgt', out='out')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_same_outputs(reloaded(target, "out"), expected)


@pytest.mark.parametrize("command", [ws.analogy, ws.teleport])
@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
@pytest.mark.parametrize("tied", [True, False])
def test_added_tokens_without_an_update_leave_the_targets_logits(tied, saved, command):
    model, target = siblings(tiny_llama(tie_word_embeddings=tied))
    word_tokenizer(WORDS).save_pretrained("src"), word_tokenizer(WORDS).save_pretrained("tgt")
    model.resize_token_embeddings(32, mean_resizing=False)
    new_rows = model.get_input_embeddings().weight[30:].clone()
    peft.get_peft_model(model, peft.LoraConfig(modules_to_save=saved)).save_pretrained(
        "adapter", save_embedding_layers=True
    )
    word_tokenizer(WORDS, ["<a>", "<b>"]).save_pretrained("adapter")
    command("adapter", source="src", target="tgt", out="out")
    found = reloaded(target, "out")
    assert_same_outputs(found, target, tokens=30)
    assert torch.equal(found.get_input_embeddings().weight[30:], new_rows) and is_tied(found) == tied


@pytest.mark.parametrize(
    ("tied", "indices"),
    [(True, [3, 17]), (False, [3, 17]), (False, {"embed_tokens": [17, 3], "lm_head": [5]})],
    ids=["tied", "untied", "by layer"],
)
def test_trainable_tokens(tied, indices):
    source, target = siblings(tiny_llama(tie_word_embeddings=tied))
    config = peft.LoraConfig(r=2, trainable_token_indices=indices)
    adapted = train_adapter(source, config, amount=0.005)
    ws.apply("adapter", base="src", out="applied")
    assert_same_outputs(reloaded(source, "applied"), adapted)
    ws.analogy("adapter", source="src", target="tgt", scale=0.5, out="out")
    found = reloaded(target, "out")
    assert_same_outputs(found, moved_by_peft(adapted, config, source=source, target=target, scale=0.5))
    assert is_tied(found) == tied
