"""Merges against their equations, written densely in float64."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import polar

import weightsurgery as ws
from tests.builders import assert_same, load, nudged, save_folder, shaken, tiny_llama, weights
from tests.test_adapters import train_adapter
from tests.test_methods import every_device
from tests.test_side_files import rows_by_token, write_model
from weightsurgery.tensors.tensor import MemoryTensor
from weightsurgery.ops.merge import sparsify
from weightsurgery.ops.merge import threshold

WEIGHTS = np.array([0.7, 0.2, 1.1])


def weigh(updates):
    return np.einsum("i,i...->i...", WEIGHTS, updates)


def band_of_magnitudes(update, skipped, kept):
    order = np.argsort(-np.abs(update), axis=None)[int(skipped * update.size) :][: int(kept * update.size)]
    return np.where(np.isin(np.arange(update.size), order).reshape(update.shape), update, 0)


def elect(updates, normalize):
    terms = weigh(updates)
    agree = np.sign(terms) == np.where(terms.sum(0) >= 0, 1, -1)
    divisor = weigh(agree).sum(0)
    return (terms * agree).sum(0) / (np.where(divisor, divisor, 1) if normalize else 1)


def stock(updates, axis):
    unit = updates / np.sqrt(np.sum(updates**2, axis, keepdims=True))
    cosine = (np.sum(unit.sum(0, keepdims=True) ** 2, axis, keepdims=True)[0] - 3) / 6
    return 3 * cosine / (1 + 2 * cosine) * updates.mean(0)


def spectral(merge):
    return lambda base, updates: (
        weigh(updates).mean(0)
        if base.ndim == 1
        else merge(weigh(updates).reshape(3, len(base), -1)).reshape(base.shape)
    )


def tsv(updates):
    u, s, vt = np.linalg.svd(updates, full_matrices=False)
    keep = s.shape[1] // 3
    return polar(np.hstack(u[..., :keep]))[0] * s[:, :keep].ravel() @ polar(np.vstack(vt[:, :keep]))[0]


def iso_c(updates):
    u, s, vt = np.linalg.svd(updates.sum(0), full_matrices=False)
    return s.mean() * u @ vt


def trimmed(updates, skipped, kept):
    return np.stack([band_of_magnitudes(update, skipped, kept) for update in updates])


@every_device
@pytest.mark.parametrize(
    ("method", "parameters", "equation"),
    [
        ("linear", {}, lambda base, updates: weigh(updates).sum(0) / 2),
        ("linear", {"normalize": False}, lambda base, updates: weigh(base + updates).sum(0) - base),
        ("task_arithmetic", {"lambda": 0.5}, lambda base, updates: 0.5 * weigh(updates).sum(0)),
        ("ties", {"density": 0.3}, lambda base, updates: elect(trimmed(updates, 0, 0.3), True)),
        ("breadcrumbs", {"density": 0.5, "gamma": 0.1}, lambda base, updates: weigh(trimmed(updates, 0.1, 0.5)).sum(0)),
        (
            "breadcrumbs_ties",
            {"density": 0.5, "gamma": 0.1},
            lambda base, updates: elect(trimmed(updates, 0.1, 0.5), False),
        ),
        ("dare_ties", {}, lambda base, updates: elect(updates, False)),
        ("model_stock", {}, lambda base, updates: stock(updates, tuple(range(1, updates.ndim)))),
        ("model_stock", {"filter_wise": True}, lambda base, updates: stock(updates, -1)),
        ("tsv", {}, spectral(tsv)),
        ("iso_c", {}, spectral(iso_c)),
    ],
)
def test_methods_are_their_equations(device, method, parameters, equation):
    base = weights()
    tuned = [nudged(nudged(base, 9), seed, 0.05) for seed in (1, 2, 3)]
    inputs = [tuned[0], ws.extract(base=base, tuned=tuned[1]).residual, tuned[2]]
    own = () if method == "model_stock" else WEIGHTS.tolist()
    result = ws.merge(inputs, method=method, base=base, weights=own, parameters=parameters, device=device).state_dict
    for name, tensor in base.items():
        old = tensor.double().numpy()
        np.testing.assert_allclose(
            result[name], old + equation(old, np.stack([state[name].numpy() - old for state in tuned])), atol=2e-5
        )


@pytest.mark.parametrize("amount", [0.001, 0.5])
def test_slerp(amount):
    first = weights()
    second = nudged(first, 1, amount)
    for arguments in ({"inputs": [first, second]}, {"inputs": [second], "base": first}):
        for name, found in ws.merge(method="slerp", parameters={"t": 0.3}, **arguments).state_dict.items():
            a, b = first[name].double(), second[name].double()
            angle = torch.cosine_similarity(a.flatten(), b.flatten(), 0).acos()
            torch.testing.assert_close(
                found, (((0.7 * angle).sin() * a + (0.3 * angle).sin() * b) / angle.sin()).float()
            )


@given(
    st.sampled_from([50, 300_000, 700_000]),
    st.floats(0, 1),
    st.sampled_from(["tied", "sparse", "sloped"]),
    st.booleans(),
)
def test_the_streamed_top_share_is_that_of_a_stable_sort(size, share, form, later_wins):
    rng = np.random.default_rng(size)
    values = rng.integers(-20, 20, size) if form == "tied" else rng.normal(size=size)
    values = (values * {"tied": 1, "sparse": rng.random(size) < 0.1, "sloped": np.arange(size) % 4700}[form]).astype(
        np.float32
    )
    count, update = int(share * size), MemoryTensor("update", values)
    order = (
        np.argsort(np.abs(values), kind="stable")[::-1] if later_wins else np.argsort(-np.abs(values), kind="stable")
    )
    expected = np.zeros_like(values)
    expected[order[:count]] = values[order[:count]]
    masked = sparsify.masked(update, sparsify.largest(update, count, later_wins=later_wins), rescale=False)
    np.testing.assert_array_equal(np.concatenate([masked.values(0, 17), masked.values(17, size)]), expected)


@pytest.mark.parametrize("levels", [2, 30, 1e6])
@pytest.mark.parametrize("share", [1e-4, 0.3, 0.5, 0.97, 1])
def test_the_cut_is_exact_when_the_sample_misleads_and_little_can_be_held(monkeypatch, levels, share):
    monkeypatch.setattr(threshold, "_MOST_HELD", 500)
    monkeypatch.setattr(threshold, "_SAMPLE", 2048)
    values = (np.random.default_rng(0).standard_normal(300_000) * levels).round().astype(np.float32)
    values[:1024] *= 50
    count = int(share * values.size)
    expected, order = np.zeros_like(values), np.argsort(-np.abs(values), kind="stable")[:count]
    expected[order] = values[order]
    np.testing.assert_array_equal(values * sparsify.largest(MemoryTensor("update", values), count)(values, 0), expected)


@pytest.mark.parametrize("method", ["dare_linear", "della_linear"])
def test_random_methods_are_seeded_and_keep_their_share(method):
    base, tuned = {"w": torch.zeros(900, 500)}, weights(shapes={"w": (900, 500)})

    def merged(seed, workers):
        return ws.merge(
            [tuned], method=method, base=base, parameters={"density": 0.4}, seed=seed, workers=workers
        ).state_dict["w"]

    result, sizes = merged(1, 1), tuned["w"].abs()
    assert torch.equal(result, merged(1, 4)) and not torch.equal(result, merged(2, 1))
    assert float(result.abs().sum()) == pytest.approx(float(sizes.sum()), rel=1e-4)
    kept = (result != 0).float().gather(1, sizes.argsort(1))
    expected = (0.28, 0.52) if method == "della_linear" else (0.4, 0.4)
    assert (float(kept[:, :100].mean()), float(kept[:, -100:].mean())) == pytest.approx(expected, abs=0.01)


RECIPE = """
merge_method: task_arithmetic
base_model: base
dtype: float64
parameters:
  weight: 1e-1
models:
  - model: base
  - model: a
    parameters:
      weight:
        - filter: mlp
          value: [0, 1, 0.5]
        - filter: head
          value: 2
  - model: b
"""


@pytest.fixture
def stack():
    shapes = {f"layers.{block}.{kind}": (4, 4) for block in range(5) for kind in ("mlp", "attn")}
    base = weights(shapes={**shapes, "head": (4, 4)})
    states = {"base": base, "a": nudged(base, 1), "b": nudged(base, 2)}
    for name, state in states.items():
        save_folder(name, state, files={"config.json": {"dtype": "float32"}})
    return states.values()


def test_gradients_and_filters_in_a_recipe_and_on_the_command_line(cli, stack):
    base, a, b = stack
    own = {f"layers.{block}.mlp": weight for block, weight in enumerate([0, 0.5, 1, 0.75, 0.5])} | {"head": 2}
    expected = {n: (t + own.get(n, 0.1) * (a[n] - t) + 0.1 * (b[n] - t)).double() for n, t in base.items()}
    Path("recipe.yml").write_text("\ufeff" + RECIPE.replace("\n", "\r\n"))
    cli("merge --config recipe.yml")
    cli(
        "merge --method task-arithmetic --base base a b --weight mlp:0,1,0.5;head:2;0.1 --weight 0.1 --dtype "
        "float64 -o flags"
    )
    assert_same(load("base+a+b"), expected, 1e-6), assert_same(load("flags"), expected, 1e-6)
    assert json.loads(Path("flags/config.json").read_text()) == {"dtype": "float64"}


def test_one_slice_of_all_layers_is_no_slicing(cli, stack):
    _, a, b = stack
    text = (
        "merge_method: slerp\nbase_model: b\nparameters: {t: [0, 1]}\nslices:\n- sources: "
        "[{model: a, layer_range: R}, {model: b, layer_range: R}]"
    )
    Path("recipe.yml").write_text(text.replace("R", "[0, 5]"))
    cli("merge --config recipe.yml -o out")
    assert_same(
        {n: load("out")[n] for n in ("layers.0.mlp", "layers.4.mlp")},
        {"layers.0.mlp": b["layers.0.mlp"], "layers.4.mlp": a["layers.4.mlp"]},
        1e-6,
    )
    Path("recipe.yml").write_text(text.replace("R", "[1, 5]"))
    assert "layer slicing" in cli("merge --config recipe.yml", fails=True)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("base_model", "base_modle", "'base_modle'. The nearest valid one is base_model"),
        ("  weight: 1e-1", "  wieght: 1", "nearest valid one is weight"),
        ("filter: head", "filtre: head", "nearest valid one is filter"),
        ("1e-1", "0,1", "must be a number"),
        ("dtype: float64", "dtype: float64\ndtype: float16", "given twice"),
        ("task_arithmetic", "passthrough", "'passthrough' is not supported"),
        ("dtype: float64", "tokenizer_source: a", "tokenizer_source"),
        ("dtype: float64", "chat_template: chatml", "chat_template"),
        ("base_model: base", "", "base_model"),
        ("dtype: float64", "dtype: &a [*a]", "expands"),
    ],
)
def test_recipe_mistakes_are_named(cli, stack, old, new, words):
    Path("recipe.yml").write_text(RECIPE.replace(old, new))
    assert words in cli("merge --config recipe.yml", fails=True)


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
