"""Updates in another layout, against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.builders import Both, rearranged, values_of
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.delta.relayout import as_update
from weightsurgery.tensors.rearrange import concatenated, section
from weightsurgery.tensors.tensor import MemoryTensor
from weightsurgery.tensors.views import Zeros


def low_rank(left, right):
    return Both(LowRank.of(MemoryTensor("update", left @ right), left, right), left @ right)


@settings(max_examples=100)
@given(st.data())
def test_low_rank_stays_low_rank_when_whole_rows_and_columns_move(data):
    rng, ranks = np.random.default_rng(0), []

    def leaf(shape):
        rank = data.draw(st.integers(0, 2))
        ranks.append(rank)
        update = low_rank(rng.normal(size=(shape[0], rank)), rng.normal(size=(rank, shape[1])))
        return update if rank else Both(Zeros(update.view), update.array)

    view, array = rearranged(data.draw, leaf)
    update = as_update(view)
    np.testing.assert_allclose(values_of(update), array, atol=1e-12)
    if array.any():
        assert update.factors is not None and update.factors.rank <= sum(ranks)


@settings(max_examples=50)
@given(st.data())
def test_dense_and_low_rank_updates_mix(data):
    rng = np.random.default_rng(0)

    def leaf(shape):
        update = low_rank(rng.normal(size=(shape[0], 1)), rng.normal(size=(1, shape[1])))
        return data.draw(st.sampled_from([update, Both(Dense(MemoryTensor("update", update.array)), update.array)]))

    view, array = rearranged(data.draw, leaf)
    np.testing.assert_allclose(values_of(as_update(view)), array, atol=1e-12)


def test_layers_that_share_a_right_factor_fuse_at_the_same_rank():
    rng = np.random.default_rng(0)
    right = rng.normal(size=(2, 6))
    views, arrays = zip(*(low_rank(rng.normal(size=(rows, 2)), right.copy()) for rows in (6, 3, 3)), strict=True)
    update = as_update(concatenated(views))
    assert update.factors.rank == 2
    np.testing.assert_allclose(values_of(update), np.vstack(arrays), atol=1e-12)


@given(st.integers(0, 12), st.sampled_from([(2, 6), (3, 4), (6, 2), (12,)]))
@settings(max_examples=50)
def test_a_cut_through_rows_keeps_its_values(start, shape):
    rng = np.random.default_rng(0)
    view, array = low_rank(rng.normal(size=(4, 2)), rng.normal(size=(2, 6)))
    expected = array.ravel()[start : start + 12].reshape(shape)
    np.testing.assert_allclose(values_of(as_update(section(view, start, shape))), expected, atol=1e-12)
