"""PEFT adapters as inputs, against the live PEFT model."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import (
    WORDS,
    assert_same,
    assert_same_outputs,
    edit_json,
    reloaded,
    tied_llama,
    tiny_gpt2,
    tiny_llama,
    tiny_vit,
    train_adapter,
    with_adapter,
    with_state,
    word_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATTERNS = {
    "rank_pattern": {"layers.1.mlp.up_proj": 2, "^model.layers.0.self_attn.q_proj": 6},
    "alpha_pattern": {"up_proj": 3},
}


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (tiny_llama, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        (tiny_llama, {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}),
        (tiny_llama, {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["model.norm"]}),
        (tiny_llama, {"target_modules": ["k_proj"], "r": 64}),
        (tied_llama, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        (tied_llama, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        (tied_llama, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        (tied_llama, {"target_modules": ["embed_tokens"]}),
        (tied_llama, {"target_modules": ["lm_head"]}),
        (tied_llama, {"target_modules": ["embed_tokens", "lm_head"]}),
        (tied_llama, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (tied_llama, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (tiny_gpt2, {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
        (tiny_gpt2, {"target_modules": ["attn.c_proj"], "use_dora": True}),
        (tiny_gpt2, {"target_modules": ["attn.c_proj", "lm_head"]}),
        (tiny_vit, {"target_modules": ["projection", "q_proj", "fc1"], "lora_bias": True, "bias": "lora_only"}),
        (tiny_vit, {"target_modules": ["projection"], "use_dora": True, "modules_to_save": ["classifier"]}),
    ],
)
def test_applying_an_adapter_gives_the_live_models_outputs(build, settings):
    model = build()
    model.save_pretrained("base")
    adapted = train_adapter(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 10, **settings}))
    ws.apply("adapter", base="base", out="out")
    found = reloaded(model, "out")
    assert_same_outputs(found, adapted)
    if not getattr(model.config, "tie_word_embeddings", False):  # On tied weights, PEFT's merge is no reference.
        assert_same(found.state_dict(), adapted.merge_and_unload().state_dict(), 1e-5)


def test_an_adapters_new_head_makes_a_classifier():
    tiny_llama(pad_token_id=0).save_pretrained("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=5)
    adapted = train_adapter(model, peft.LoraConfig(task_type="SEQ_CLS"))
    ws.apply("adapter", base="base", out="out")
    found = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert_same_outputs(found, adapted)
    assert_same(found.state_dict(), adapted.merge_and_unload().state_dict(), 1e-5)


def test_an_adapter_with_added_tokens():
    model = tiny_llama()
    model.save_pretrained("base"), word_tokenizer(WORDS).save_pretrained("base")
    model.resize_token_embeddings(31, mean_resizing=False)
    adapted = train_adapter(model, peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]))
    word_tokenizer(WORDS, ["<new>"]).save_pretrained("adapter")
    ws.apply("adapter", base="base", out="out")
    found = reloaded(model, "out")
    assert_same_outputs(found, adapted)
    assert_same(found.state_dict(), adapted.merge_and_unload().state_dict(), 1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        *(({"init_lora_weights": start}, start) for start in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")),
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_qalora": True}, "use_qalora"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"r": 3}, "rank"),
    ],
)
def test_adapters_that_cannot_be_applied_are_refused_by_name(change, named):
    train_adapter(tiny_llama(), peft.LoraConfig())
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ws.SurgeryError, match=named):
        ws.apply("adapter", base=tiny_llama().state_dict())


@pytest.mark.parametrize("version", ["0.22.0", "0.18.1"])
def test_lora_on_multihead_attention(version):
    """Before 0.22, PEFT added the update of `out_proj` twice, and it still does for adapters of that time."""
    torch.manual_seed(0)
    model, tokens = torch.nn.TransformerEncoderLayer(16, 2, 24).eval(), torch.randn(5, 2, 16)
    train_adapter(model, peft.LoraConfig(r=2, target_modules=["self_attn", "linear1"]))
    edit_json("adapter/adapter_config.json", peft_version=version)
    found = with_state(model, ws.apply("adapter", base=model.state_dict()).state_dict)
    torch.testing.assert_close(found(tokens), with_adapter(model, "adapter")(tokens))
