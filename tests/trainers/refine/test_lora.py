"""The student's LoRA: what is saved is what was trained, also after a kill and on several processes."""

import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import assert_same, load
from tests.trainers.builders import torchrun
from tests.trainers.refine.builders import BRIEFLY, tiny
from trainers.refine.lora import Lora, adaptable_layers
from trainers.refine.run import refine
from trainers.refine.task import DistillationTask

CAUSAL, ENCODER = transformers.AutoModelForCausalLM, transformers.AutoModel
MIXTURE = {"num_key_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}


@pytest.mark.parametrize("from_start", [False, True])
@pytest.mark.parametrize(
    ("kind", "classes", "settings"),
    [
        ("gpt2", CAUSAL, {}),
        ("mamba", CAUSAL, {}),
        ("qwen2_moe", CAUSAL, MIXTURE | {"shared_expert_intermediate_size": 8}),
        ("nomic_bert", ENCODER, {}),
    ],
)
def test_the_saved_model_computes_what_the_adapted_one_did(kind, classes, settings, from_start):
    tiny(kind, "base", classes=classes, **settings)
    start = ws.extract(base="base", tuned="base-tuned", rank=2, out="start.safetensors").out if from_start else None
    model = classes.from_pretrained(ws.apply(start, base="base").out if start else "base")
    inside = set(adaptable_layers(model.base_model).values())
    lora = Lora(model, [name for name, layer in model.named_modules() if layer in inside], rank=4)
    assert lora.changed_layers() == []
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name and "dt_proj" not in name:  # Mamba reads that layer's weight, and never calls it.
                parameter.normal_(std=0.1)
    with lora.as_residual() as adapter:
        ws.save_trained("base", start=start, residual=adapter, out="out")
    ids = torch.tensor([[7, 8, 9]])
    torch.testing.assert_close(classes.from_pretrained("out")(ids)[0], model(ids)[0], atol=1e-4, rtol=0)


def test_an_interrupted_run_resumes_to_the_same_weights(monkeypatch):
    tiny("llama", "src"), tiny("llama", "tgt", seed=1)
    settings = BRIEFLY | {"target": "tgt", "max_new_tokens": 2, "save_every": 0}
    refine(**settings | {"out": "whole"})

    def interrupt(task, step, steps):
        if step == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DistillationTask, "after_step", interrupt)
        refine(**settings)
    assert refine(**settings).run.resumed_from == 3 and not Path("out.resume").exists()
    assert_same(load("out"), load("whole"))


def test_two_processes_train_what_one_does_with_accumulation(cli):
    tiny("llama", "src"), tiny("llama", "tgt", seed=1)
    line = "refine --src src --tuned src-tuned --tgt tgt --samples samples.txt --max-steps 4 --max-new-tokens 2 -q"
    line += " --lr 1e-2 --device cpu --precision fp32"
    subprocess.run([*torchrun(2), "-m", "weightsurgery", *line.split(), "-o", "two"], check=True, timeout=200)
    cli(f"{line} --accumulate 2 -o one")
    assert_same(load("two"), load("one"), 2e-5)
