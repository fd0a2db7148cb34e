"""mergekit's recipes, and the same settings on the command line."""

import json
from pathlib import Path

import pytest

from tests.builders import assert_same, load, nudged, save_folder, weights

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


@pytest.mark.parametrize(
    ("option", "number", "gradient"),
    [
        ("--weight 0,5 --weight 1", "0.5", "0.0,5.0"),
        ("--weight 1 --weight mlp:-1,25;1", "-1.25", "-1.0,25.0"),
        ("--density 0,05", "0.05", "0.0,5.0"),
        ("--set lambda=1,5", "1.5", "1.0,5.0"),
    ],
)
def test_what_may_be_a_decimal_comma_is_refused(cli, stack, option, number, gradient):
    message = cli(f"merge --method ties --base base a b {option} -o out", fails=True)
    assert f"Write {number} " in message and f"or {gradient} " in message and not Path("out").exists()


@pytest.mark.parametrize(("text", "first", "last"), [("0,1", 0, 1), ("1,0", 1, 0), ("0.0,5.0", 0, 5)])
def test_two_values_that_are_plainly_a_gradient(cli, stack, text, first, last):
    base, a, _ = stack
    cli(f"merge --method task_arithmetic --base base a --weight {text} -o out")
    for name, weight in (("layers.0.mlp", first), ("layers.4.mlp", last)):
        assert_same({name: load("out")[name]}, {name: base[name] + weight * (a[name] - base[name])}, 1e-5)
