"""Refining causal language models."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import weightsurgery as ws
from tests.trainers.refine.builders import PROMPTS, WORDS, tiny
from trainers.refine.language import LanguageDistiller
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime


def completions(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(f"{prompt}") for prompt in PROMPTS[1:300:3]])
    return tokenizer.batch_decode(model.generate(ids, max_new_tokens=2, do_sample=False)[:, -2:])


@pytest.mark.parametrize(
    ("target", "emit", "line"),
    [
        ("related", "peft", lambda prompt: json.dumps({"prompt": f"{prompt}"})),
        ("unrelated", "residual", lambda prompt: f"{prompt}"),
        ("other", "checkpoint", lambda prompt: json.dumps({"messages": [{"role": "user", "content": prompt}]})),
    ],
)
def test_a_language_model_moves_to_any_base(cli, language, target, emit, line):
    Path("samples").write_text("\r\n".join(map(line, PROMPTS)))
    out, base = "out.safetensors" if emit == "residual" else "out", language / target
    inputs = ["--src", language / "src", "--tgt", base, "--residual", language / "adapter"]
    found = json.loads(
        cli(
            f"refine --samples samples --stop . --max-new-tokens 5 --lr 1e-2 --emit {emit} -o {out} --json", *inputs
        ).stdout
    )
    assert found["start"] == ("teleport" if target == "related" else "zero")
    assert found["agreement_before"] < 0.8 < found["agreement_after"]
    if emit == "residual":
        ws.apply(out, base=base, out="out")
    model = transformers.AutoModelForCausalLM.from_pretrained(base if emit == "peft" else "out")
    ours = completions(peft.PeftModel.from_pretrained(model, "out") if emit == "peft" else model, base)
    teacher = peft.PeftModel.from_pretrained(type(model).from_pretrained(language / "src"), language / "adapter")
    assert sum(map(str.__eq__, ours, completions(teacher, language / "src"))) > 90


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("mamba", {}), ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]})],
)
def test_the_teachers_batched_completions_are_generates(kind, settings):
    tiny(kind, "src", **settings)
    settings = RefineSettings(stop=tuple(WORDS[20:]), max_new_tokens=8, precision="fp32", device="cpu")
    distiller = LanguageDistiller(Path("samples.txt"), settings, Runtime(settings))
    distiller.run_teacher(ws.open_model("src"))
    model, lengths = transformers.AutoModelForCausalLM.from_pretrained("src"), set()
    for index, prompt in enumerate(distiller._prompts):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=[2, *range(20, 30)])[
            0, len(prompt) :
        ]
        assert distiller._completions[index].tokens == expected.tolist()
        lengths.add(len(expected))
    assert len(lengths) > 1
