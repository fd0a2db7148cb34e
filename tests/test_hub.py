"""Real models, downloaded from the Hugging Face Hub."""

import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits

import weightsurgery as ws
from tests.builders import assert_same, load, outputs, papers, save, train_adapter
from weightsurgery.formats.checkpoint.reader import open_weights
from weightsurgery.formats.hub import download
from weightsurgery.model.families.detr import unused_rows

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore::UserWarning")]

SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(autouse=True)
def free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def perturbed(model, amount=0.01):
    """Writes `tgt`: the model with noise of this share of each matrix's spread. Returns both sets of tensors."""
    shutil.copytree(download(model), "tgt", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.manual_seed(0)
    source = load_file(download(model) / "model.safetensors")
    target = {n: t + amount * t.std() * torch.randn_like(t) if t.ndim == 2 else t for n, t in source.items()}
    save("tgt/model.safetensors", target, {"format": "pt"})
    return source, target


@threadpool_limits.wrap(1)
def test_every_formula_on_detrs_encoder():
    source, target = perturbed("facebook/detr-resnet-50", 0.05)
    layers = [name for name, tensor in source.items() if name.startswith("model.encoder.") and tensor.ndim == 2]
    cores = {name: 0.05 * papers.random_band(256, seed) for seed, name in enumerate(layers)}
    old, new = ({name: papers.matrix(state[name]) for name in layers} for state in (source, target))
    tuned = {name: torch.tensor(old[name] + papers.equation_11(old[name], None, cores[name])) for name in layers}
    ws.extract(base="facebook/detr-resnet-50", tuned=tuned, kind="svft", out="r.safetensors")
    assert len(layers) == 36 and set(load("r.safetensors")) == {f"band/{name}" for name in layers}
    for command, options, equation in papers.METHODS:
        getattr(ws, command)(
            "r.safetensors", source="facebook/detr-resnet-50", target="tgt", out="out", force=True, **options
        )
        result = load("out")
        for name in layers:
            found = papers.matrix(result.pop(name)) - new[name]
            assert papers.relative_error(found, equation(old[name], new[name], cores[name])) < 1e-4
        assert all(
            np.asarray(tensor).tobytes() == np.asarray(target[name]).tobytes() for name, tensor in result.items()
        )


def test_a_chat_fine_tune_moves_with_its_template_and_end_token(cli):
    perturbed(SMOL)
    cli(f"paramdelta --src {SMOL} --tgt tgt --tuned {SMOL}-Instruct")
    out = "tgt+SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = transformers.AutoModelForCausalLM.from_pretrained(out).generate(
        **prompt, max_new_tokens=120, do_sample=False
    )
    text = tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :])
    assert "Paris" in text and text.endswith("<|im_end|>") and tokenizer.eos_token == "<|im_end|>"


def test_an_earlier_generation_is_unrelated(cli):
    line = f"teleport --src {SMOL} --tgt HuggingFaceTB/SmolLM-135M --tuned {SMOL}-Instruct"
    assert "unrelated" in cli(line, fails=True)


def test_a_sentiment_classifier_moves_with_its_labels(cli):
    base = "distilbert/distilbert-base-uncased"
    perturbed(base)
    cli(f"teleport --src {base} --tgt tgt --tuned {base}-finetuned-sst-2-english -o out")
    answers = transformers.pipeline("text-classification", "out")(["A wonderful film.", "A dull, dreadful film."])
    assert [answer["label"] for answer in answers] == ["POSITIVE", "NEGATIVE"]


def test_an_rslora_adapter_on_gpt2s_hub_file():
    model = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    patterns = {"rank_pattern": {"h.3.attn.c_attn": 16, "mlp.c_proj": 2}, "alpha_pattern": {"h.0.attn.c_proj": 4}}
    config = peft.LoraConfig(r=8, lora_alpha=16, use_rslora=True, target_modules=["c_attn", "c_proj"], **patterns)
    adapted = train_adapter(model, config)
    ws.apply("adapter", base=download("openai-community/gpt2") / "model.safetensors", out="out/model.safetensors")
    model.config.save_pretrained("out")
    found = type(model).from_pretrained(Path("out"))
    torch.testing.assert_close(outputs(found), outputs(adapted), rtol=1e-3, atol=1e-2)
    assert_same(found.state_dict(), adapted.merge_and_unload().state_dict(), 1e-5)


@pytest.mark.parametrize(
    ("other", "verdict"), [(f"{SMOL}-Instruct", "related"), ("HuggingFaceTB/SmolLM-135M", "unrelated")]
)
def test_inspects_verdict(other, verdict):
    assert ws.inspect(SMOL, other, include="model.layers.1?.self_attn.*").verdict == verdict


def test_detr_has_unused_rows_for_new_classes():
    config = open_weights("facebook/detr-resnet-50", "model").config
    assert unused_rows(config) == [0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83]


@pytest.mark.parametrize("command", ["teleport", "analogy"])
def test_an_adapter_that_only_adds_tokens_leaves_the_instruct_models_logits(cli, command):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model, old_tokens = transformers.AutoModelForCausalLM.from_pretrained(SMOL), len(tokenizer)
    tokenizer.add_tokens(["<tool>", "</tool>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    cli(f"{command} --src {SMOL} --tgt {SMOL}-Instruct --residual adapter -o out")
    found, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        for path in ("out", f"{SMOL}-Instruct")
    )
    assert found.config.vocab_size == len(transformers.AutoTokenizer.from_pretrained("out")) == old_tokens + 2
    torch.testing.assert_close(outputs(found, old_tokens), outputs(expected), rtol=0, atol=1e-3)
