"""PEFT adapters in and out, against PEFT itself; and the ABRA authors' files."""

import copy
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import weightsurgery as ws
from tests import papers
from tests.builders import assert_same, load, nudged, save, shaken, tiny_llama, weights, word_tokenizer
from tests.test_names import tiny_vit
from weightsurgery.formats.abra import sketch_vectors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tiny_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, vocab_size=30, n_positions=20, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def tied_llama():
    return tiny_llama(tie_word_embeddings=True)


def train_adapter(model, config):
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained("adapter")
    return adapted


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
def test_applying_an_adapter_equals_pefts_merge(build, settings):
    model = build()
    model.save_pretrained("base")
    merged = train_adapter(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 10, **settings})).merge_and_unload()
    ws.apply("adapter", base="base", out="out")
    assert_same(type(model).from_pretrained("out").state_dict(), merged.state_dict(), 1e-5)


def test_an_adapters_new_head_makes_a_classifier():
    tiny_llama(pad_token_id=0).save_pretrained("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=5)
    merged = train_adapter(model, peft.LoraConfig(task_type="SEQ_CLS")).merge_and_unload()
    ws.apply("adapter", base="base", out="out")
    assert_same(
        transformers.AutoModelForSequenceClassification.from_pretrained("out").state_dict(), merged.state_dict(), 1e-5
    )


def test_an_adapter_with_added_tokens():
    model, words = tiny_llama(), [f"w{index}" for index in range(30)]
    model.save_pretrained("base"), word_tokenizer(words).save_pretrained("base")
    model.resize_token_embeddings(31, mean_resizing=False)
    merged = train_adapter(model, peft.LoraConfig(target_modules=["embed_tokens", "lm_head"])).merge_and_unload()
    word_tokenizer(words, ["<new>"]).save_pretrained("adapter")
    ws.apply("adapter", base="base", out="out")
    assert_same(type(model).from_pretrained("out").state_dict(), merged.state_dict(), 1e-5)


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


def outputs(model):
    inputs = torch.ones(1, 3, 16, 16) if model.config.model_type == "vit" else torch.arange(10)[None]
    return model.eval()(inputs).logits.detach()


@pytest.mark.parametrize("build", [tiny_llama, tied_llama, tiny_gpt2, tiny_vit])
def test_an_emitted_adapter_loads_in_peft(build):
    source = build()
    source.save_pretrained("src"), shaken(source, 1).save_pretrained("tgt"), shaken(source, 2).save_pretrained("tuned")
    inputs = {"source": "src", "target": "tgt", "tuned": "tuned"}
    ws.teleport(**inputs, out="direct")
    assert ws.teleport(**inputs, emit="peft", rank=100, out="adapter").kept == pytest.approx(1)
    adapted = peft.PeftModel.from_pretrained(type(source).from_pretrained("tgt"), "adapter")
    torch.testing.assert_close(outputs(adapted), outputs(type(source).from_pretrained("direct")))
    ws.apply("adapter", base="tgt", out="again")
    assert_same(load("again"), load("direct"), 1e-5)
    kept = ws.teleport(**inputs, emit="peft", rank=2, out="small").kept
    ws.apply("small", base="tgt", out="lossy")
    lost, total = (
        sum(float((load("direct")[n] - t).square().sum()) for n, t in load(path).items()) for path in ("lossy", "tgt")
    )
    assert kept == pytest.approx(1 - lost / total, abs=1e-3)


def test_an_adapter_is_teleported_as_an_adapter():
    source = tiny_gpt2()
    source.save_pretrained("src"), shaken(source, 1).save_pretrained("tgt")
    train_adapter(source, peft.LoraConfig(r=3, target_modules=["c_attn", "c_proj"], rank_pattern={"c_attn": 5}))
    ws.teleport("adapter", source="src", target="tgt", out="direct")
    ws.teleport("adapter", source="src", target="tgt", emit="peft", out="moved")
    assert {n: t.shape for n, t in load("moved").items()} == {n: t.shape for n, t in load("adapter").items()}
    merged = peft.PeftModel.from_pretrained(type(source).from_pretrained("tgt"), "moved").merge_and_unload()
    assert_same(merged.state_dict(), type(source).from_pretrained("direct").state_dict(), 1e-5)


ORIGINAL = {
    f"transformer.encoder.{theirs}": f"model.encoder.layers.{ours}"
    for theirs, ours in (
        ("fusion_layers.0.attn.values_l_proj", "0.fusion_layer.attn.values_text_proj"),
        ("layers.1.self_attn.value_proj", "1.deformable_layer.self_attn.value_proj"),
        ("text_layers.2.self_attn.out_proj", "2.text_enhancer_layer.self_attn.out_proj"),
    )
}


def torch_sketch_vectors(layer, rows, columns):
    seed = 0
    for byte in layer.encode():
        seed = (131 * seed + byte) % 2147483647
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(8, length, generator=generator, dtype=torch.float64).numpy() for length in (columns, rows))
    return y, x


@pytest.mark.parametrize("shape", [(256, 1024), (7, 5)])
def test_sketch_vectors_are_torchs(shape):
    for found, expected in zip(sketch_vectors("a.b", *shape), torch_sketch_vectors("a.b", *shape), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("form", ["pth", "band", "delta"])
@pytest.mark.parametrize("converted", [False, True])
def test_the_abra_authors_class_experts(form, converted):
    parent, stored, updates = weights(shapes={f"{layer}.weight": (24, 9) for layer in ORIGINAL}), {}, {}
    for seed, layer in enumerate(ORIGINAL):
        (u, s, v), core = papers.signed_svd(papers.matrix(parent[f"{layer}.weight"])), papers.random_band(9, seed, 1)
        updates[layer], (y, x) = u @ core @ v.T, torch_sketch_vectors(layer, 24, 9)
        parts = {"band": core[core != 0]} if form == "band" else {"delta": updates[layer]}
        parts["sketch"] = (y @ updates[layer] * x).sum(1)
        if form == "pth":
            parts = {"svft_layer.u": u, "svft_layer.s_pre": np.diag(s), "svft_layer.s": core, "svft_layer.v": v.T}
        stored |= {f"{layer}.{part}": torch.tensor(values).float() for part, values in parts.items()}
    path = "bus.pth" if form == "pth" else save("bus.safetensors", stored, {"abra": '{"off_diag": 1}'})
    if form == "pth":
        torch.save({"model": {f"module.{name}": tensor for name, tensor in stored.items()}}, path)
    spelt = {layer: f"{ORIGINAL[layer] if converted else layer}.weight" for layer in ORIGINAL}
    source = {spelt[layer]: parent[f"{layer}.weight"] for layer in ORIGINAL}
    expected = {spelt[layer]: source[spelt[layer]] + torch.tensor(updates[layer]).float() for layer in ORIGINAL}
    assert_same(ws.apply(path, base=source).state_dict, expected, 1e-5)
    if form != "delta":
        with pytest.raises(ws.SurgeryError, match=r"values_l_proj.*another source"):
            ws.apply(path, base=nudged(source, 1))


def test_an_original_domain_expert_fills_in_a_transformers_model():
    prefix, packed = "model.encoder.layers.0.text_enhancer_layer.self_attn", torch.randn(12, 4)
    base = weights(shapes={f"{prefix}.{part}.weight": (4, 4) for part in ("query", "key", "value")})
    base |= weights(shapes={"model.encoder.layers.0.fusion_layer.attn.text_proj.weight": (8, 4)})
    expert = {"transformer.encoder.text_layers.0.self_attn.in_proj_weight": packed}
    result = ws.analogy(source=base, target=expert, over=base, tuned=nudged(base, 1, only=list(base)[3:])).state_dict
    assert torch.equal(torch.cat([result[name] for name in list(base)[:3]]), packed)


@pytest.mark.parametrize("kind", ["svft", "dense", "lora"])
def test_a_residual_of_another_source_is_refused_by_layer(kind):
    source = weights()
    residual = ws.extract(base=source, tuned=nudged(source, 2), kind=kind, lossy=True).residual
    with pytest.raises(ws.SurgeryError, match=r"^wide\.weight .* another source"):
        ws.teleport(residual, source=nudged(source, 3, 0.01, only=["wide.weight"]), target=source)
