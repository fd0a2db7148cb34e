"""One fine-tune gives one result, whatever form and layout it comes in and goes out in."""

import contextlib
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import weightsurgery as ws
from tests.builders import Layout, LowRankTune, papers, separate_weights

layouts = st.builds(Layout, st.booleans(), st.booleans(), st.booleans(), st.booleans())
forms = st.sampled_from(["checkpoint", "residual", "adapter"])
seeds = st.integers(0, 1000)
every_output = pytest.mark.parametrize("emit", ["checkpoint", "residual", "peft"])
EXAMPLES = 10


@contextlib.contextmanager
def empty_folder():
    """Hypothesis runs all of a test's examples in one scratch folder."""
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        yield


def finetune_as(form, layout, tune, source, name):
    if form == "adapter":
        return layout.adapter(tune, name)
    tuned = layout.checkpoint(tune.weights, name)
    if form == "checkpoint":
        return tuned
    in_memory = isinstance(source, dict) and isinstance(tuned, dict)
    summary = ws.extract(base=source, tuned=tuned, out=None if in_memory else f"{name}.safetensors")
    return summary.out or summary.residual


def result_on(target, emit, operation):
    """The target's tensors after an operation, by way of what it emits."""
    summary = operation(emit=emit, **({"rank": 64, "out": "emitted"} if emit == "peft" else {}))
    if emit != "checkpoint":
        summary = ws.apply(summary.out or summary.residual, base=target)
    return summary.state_dict or load_file(summary.out / "model.safetensors")


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=2e-5, err_msg=name)


def added(source, target, tuned):
    return target + tuned - source


@every_output
@pytest.mark.parametrize(("command", "equation"), [("analogy", added), ("teleport", papers.teleported)])
@settings(max_examples=EXAMPLES)
@given(seed=seeds, tied=st.booleans(), form=forms, of_source=layouts, of_target=layouts, of_tuned=layouts)
def test_moving(command, equation, emit, seed, tied, form, of_source, of_target, of_tuned):
    rng = np.random.default_rng(seed)
    old = separate_weights(rng, tied=tied)
    new = {name: values + 0.2 * rng.normal(size=values.shape) for name, values in old.items()}
    tune = LowRankTune(rng, old)
    expected = {name: equation(old[name], new[name], tune.weights[name]) for name in old}
    with empty_folder():
        source, target = of_source.checkpoint(old, "source"), of_target.checkpoint(new, "target")
        finetune = {"tuned" if form == "checkpoint" else "residual": finetune_as(form, of_tuned, tune, source, "tuned")}
        found = result_on(
            target, emit, lambda **options: getattr(ws, command)(source=source, target=target, **finetune, **options)
        )
    assert_close(found, of_target.arranged(expected))


def ties(updates):
    """With density 0.5: the mean of the larger halves, where they agree with the sign of their sum."""
    trimmed = np.stack([update * (abs(update) > np.median(abs(update))) for update in updates])
    agrees = trimmed * trimmed.sum(0) > 0
    return (trimmed * agrees).sum(0) / np.maximum(agrees.sum(0), 1)


@every_output
@pytest.mark.parametrize(
    ("method", "parameters", "equation"),
    [("task_arithmetic", {}, sum), ("ties", {"density": 0.5}, ties)],
    ids=["task_arithmetic", "ties"],
)
@settings(max_examples=EXAMPLES)
@given(
    seed=seeds,
    tied=st.booleans(),
    of_source=layouts,
    of_base=layouts,
    inputs=st.lists(st.tuples(forms, layouts), min_size=2, max_size=2),
)
def test_merging(method, parameters, equation, emit, seed, tied, of_source, of_base, inputs):
    rng = np.random.default_rng(seed)
    old = separate_weights(rng, tied=tied)
    tunes = [LowRankTune(rng, old) for _ in inputs]
    expected = {
        name: values + equation([tune.weights[name] - values for tune in tunes]) for name, values in old.items()
    }
    with empty_folder():
        # Residuals are extracted from one copy of the model, and merged into another.
        source, base = of_source.checkpoint(old, "source"), of_base.checkpoint(old, "base")
        finetunes = [
            finetune_as(form, layout, tune, source, name)
            for (form, layout), tune, name in zip(inputs, tunes, "ab", strict=True)
        ]
        found = result_on(
            base,
            emit,
            lambda **options: ws.merge(finetunes, method=method, base=base, parameters=parameters, **options),
        )
    assert_close(found, of_base.arranged(expected))
