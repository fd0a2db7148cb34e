"""What every merge method shares: adapters, tokens, variances, heads and ties."""

from pathlib import Path

import peft
import pytest
import torch

import weightsurgery as ws
from tests.builders import (
    assert_same,
    load,
    nudged,
    rows_by_token,
    save_folder,
    shaken,
    tiny_llama,
    train_adapter,
    weights,
    write_model,
)


def test_adapters_merge_into_an_adapter():
    model = tiny_llama()
    model.save_pretrained("base")
    merged = []
    for name, modules in (("a", ["q_proj", "up_proj"]), ("b", ["q_proj"])):
        merged.append(
            train_adapter(model, peft.LoraConfig(r=2, target_modules=modules)).merge_and_unload().state_dict()
        )
        Path("adapter").rename(name)
    ws.merge(["a", "b"], method="task_arithmetic", base="base", emit="peft", out="both")
    expected = {name: merged[0][name] + merged[1][name] - tensor for name, tensor in model.state_dict().items()}
    assert_same(peft.PeftModel.from_pretrained(model, "both").merge_and_unload().state_dict(), expected, 1e-5)


def test_every_inputs_tokens_survive():
    model = tiny_llama()
    first, second = (
        write_model("a", shaken(model, 1), added=["<a>", "<c>"]),
        write_model("b", shaken(model, 2), added=["<c>", "<b>"]),
    )
    write_model("base", model)
    ws.merge(["a", "b"], method="linear", base="base", out="out")
    for token, row in rows_by_token("out").items():
        torch.testing.assert_close(row, torch.stack([rows[token] for rows in (first, second) if token in rows]).mean(0))
    assert len(rows_by_token("out")) == 33


def test_variances_stay_positive_and_heads_of_different_tasks_are_not_averaged():
    base, tuned = {"bn.running_var": torch.tensor([4.0])}, {"bn.running_var": torch.tensor([1.0])}
    assert_same(
        ws.merge([tuned, dict(tuned)], method="task_arithmetic", base=base).state_dict,
        {"bn.running_var": torch.tensor([0.25])},
        1e-6,
    )
    save_folder("base", weights(), files={"config.json": {}})
    for seed, label in enumerate("ab"):
        save_folder(
            label, nudged(weights() | {"head": torch.ones(2)}, seed), files={"config.json": {"id2label": {"0": label}}}
        )
    with pytest.raises(ws.SurgeryError, match="different labels"):
        ws.merge(["a", "b"], method="ties", base="base")


@pytest.mark.parametrize("method", ["dare_ties", "della"])
def test_random_merges_keep_tied_weights_tied(method):
    base = weights(shapes={"model.embed_tokens.weight": (50, 8), "model.fc.weight": (8, 8)})
    for name, state in {"base": base, "one": nudged(base, 1), "two": nudged(base, 2)}.items():
        files = {"config.json": {"tie_word_embeddings": True, "vocab_size": 50}}
        save_folder(name, state | {"lm_head.weight": state["model.embed_tokens.weight"]}, files=files)
    found = load(ws.merge(["one", "two"], base="base", method=method, parameters={"density": 0.5}, out="out").out)
    assert torch.equal(found["lm_head.weight"], found["model.embed_tokens.weight"])
    assert not torch.equal(found["lm_head.weight"], base["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    "recipe",
    [
        {"method": "linear", "weights": [-1, 2]},
        {"method": "linear", "weights": [-1, 1.5], "parameters": {"normalize": False}},
        {"method": "slerp", "parameters": {"t": 2}},
    ],
    ids=["linear", "unnormalised", "slerp"],
)
def test_an_extrapolating_merge_keeps_variances_positive(recipe):
    first = weights() | {"bn.running_var": torch.tensor([4.0, 1, 2])}
    second = nudged(weights(), 1) | {"bn.running_var": torch.tensor([1.0, 3, 0.01])}
    variances = ws.merge([first, second], **recipe).state_dict["bn.running_var"]
    assert (variances > 0).all() and variances[0] < 1 < variances[1]
