"""Which entries of an update the sparse methods keep."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weightsurgery as ws
from tests.builders import weights
from weightsurgery.ops.merge import sparsify, threshold
from weightsurgery.tensors.tensor import MemoryTensor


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
