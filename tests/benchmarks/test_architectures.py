"""A sample of the sweep in benchmarks/architectures, and checks that its reference is true and its judge can fail."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.architectures import live
from benchmarks.architectures.attempt import attempt
from benchmarks.architectures.jobs import REQUIRED
from benchmarks.architectures.outcomes import Verdict
from benchmarks.architectures.run_ws import run_ws
from benchmarks.architectures.toys import Toy, cached_toy

SAMPLE = [
    "llama",  # Untied
    "gpt2",  # Tied, with transposed layers
    "t5",  # One embedding under four names
    "bert",  # A tied bias
    "mixtral",  # Experts that are fused on loading
    "deepseek_v3",  # Dense and mixture layers
    "mamba",  # Layers on which PEFT forbids a LoRA
    "gemma3",  # Multimodal, and renamed on loading
    "clip",  # Two towers and a bare parameter
    "vit",  # Renamed on loading
    "resnet",  # Convolutions and BatchNorm
    "wav2vec2",  # Weight normalisation
    "falcon",  # A subclass of Linear
    "bloom",  # Reads layers' weights without calling them
]


@pytest.fixture(scope="module")
def toy_of(tmp_path_factory):
    work = tmp_path_factory.mktemp("architectures")

    def build(model_type):
        toy = cached_toy(model_type, work)
        assert isinstance(toy, Toy), toy
        return toy

    return build


@pytest.mark.parametrize("job", REQUIRED)
@pytest.mark.parametrize("model_type", SAMPLE)
def test_the_result_is_right(toy_of, model_type, job):
    peft_cannot_make_it = (model_type, job) == ("mamba", "lora")
    outcome = attempt(run_ws, toy_of(model_type), REQUIRED[job])
    assert outcome.verdict == (Verdict.NOT_APPLICABLE if peft_cannot_make_it else Verdict.RIGHT), outcome.reason


@pytest.mark.parametrize("model_type", ["gpt2", "t5", "bert", "mixtral", "vit"])
def test_an_adapters_effective_weights_give_its_outputs(toy_of, model_type):
    toy = toy_of(model_type)
    wanted = live.outputs(live.load_adapter(toy.load("source"), toy.folder / "head"))
    plain = toy.load("source")
    before = live.outputs(plain)
    live.assign_weights(plain, toy.weights("head"))
    assert (live.outputs(plain) - wanted).norm() < 1e-3 * (wanted - before).norm()


def spoilt(change):
    """A tool that runs `ws`, then lets `change` edit the result's tensors and config."""

    def tool(toy, job, out):
        assert run_ws(toy, job, out) is None
        tensors, config = load_file(out / "model.safetensors"), json.loads((out / "config.json").read_text())
        change(tensors, config)
        (out / "model.safetensors").unlink()
        save_file(tensors, out / "model.safetensors", {"format": "pt"})
        (out / "config.json").write_text(json.dumps(config))

    return tool


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors, _: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.001), "up_proj.weight is off by"),
        (lambda tensors, _: tensors["model.layers.1.mlp.up_proj.weight"].fill_(torch.nan), "is off by nan"),
        (lambda tensors, _: tensors["model.norm.weight"].mul_(1.000001), "model.norm.weight should be unchanged"),
        (lambda tensors, _: tensors.pop("model.norm.weight"), "missing_keys"),
        (lambda _, config: config.update(initializer_range=0.02), "initializer_range"),
        (lambda _, config: config.update(architectures=["LlamaModel"]), "names the class"),
    ],
)
def test_a_spoilt_result_is_wrong(toy_of, change, reason):
    outcome = attempt(spoilt(change), toy_of("llama"), REQUIRED["lora"])
    assert outcome.verdict == Verdict.WRONG
    assert reason in outcome.reason


def test_a_head_merged_into_its_tied_embedding_is_wrong(toy_of):
    def retie(toy, _, out):
        model = toy.load("target")
        weights = REQUIRED["head"].expected(toy)
        model.load_state_dict(weights | {"transformer.wte.weight": weights["lm_head.weight"]})
        model.save_pretrained(out)

    outcome = attempt(retie, toy_of("gpt2"), REQUIRED["head"])
    assert outcome.verdict == Verdict.WRONG
    assert "transformer.wte.weight should be unchanged" in outcome.reason


def test_an_adapter_of_another_finetune_is_wrong(toy_of):
    def substitute(toy, _, out):
        shutil.copytree(toy.folder / "lora", out)

    assert attempt(substitute, toy_of("llama"), REQUIRED["emit"]).verdict == Verdict.WRONG
