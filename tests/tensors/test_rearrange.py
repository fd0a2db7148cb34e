"""Views that move elements about, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import weightsurgery as ws
from tests.builders import Both, rearranged, values_of
from weightsurgery.tensors.rearrange import (
    Run,
    columns,
    concatenated,
    leaves,
    scatter,
    section,
    side_by_side,
    stacked,
    stitch,
    substitute,
    transposed,
    unstacked,
)
from weightsurgery.tensors.tensor import MemoryTensor

quick = settings(max_examples=50)
sizes = st.integers(1, 5)


class Numbered:
    """Makes tensors in which no value occurs twice, so that a value says where it came from."""

    def __init__(self):
        self.count = 0

    def __call__(self, shape):
        array = np.arange(math.prod(shape), dtype=np.float32).reshape(shape) + self.count + 1
        self.count += array.size
        return Both(MemoryTensor("leaf", array), array)


def mapped(tensor, function):
    return MemoryTensor(tensor.label, function(values_of(tensor)))


@quick
@given(st.data())
def test_any_range_of_a_view_reads_as_numpys(data):
    view, array = rearranged(data.draw, Numbered())
    start = data.draw(st.integers(0, array.size - 1))
    stop = data.draw(st.integers(start + 1, array.size))
    assert view.shape == array.shape
    for read in (view.values, view.raw):
        np.testing.assert_array_equal(read(start, stop), array.ravel()[start:stop])
    view.values(0, view.size)[:] = -1  # The caller may overwrite what it gets.
    np.testing.assert_array_equal(values_of(view), array)


@quick
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 6), st.integers(1, 6)), min_size=1, max_size=6))
def test_stitching_any_runs_of_mixed_dtypes(picks):
    arrays = [np.arange(12, dtype=np.float16), -np.arange(12, dtype=np.float32) / 3]
    tensors = [MemoryTensor("leaf", array) for array in arrays]
    expected = np.concatenate([arrays[which][start : start + length] for which, start, length in picks])
    view = stitch([Run(tensors[which], start, length) for which, start, length in picks], expected.shape)
    np.testing.assert_array_equal(values_of(view), expected)
    np.testing.assert_array_equal(view.raw(0, view.size), expected, strict=True)


@quick
@given(sizes, sizes, st.integers(2, 5))
def test_joining_undoes_splitting_and_gives_the_very_tensor(count, height, width):
    stack, array = Numbered()((count, height, width))
    np.testing.assert_array_equal(values_of(transposed(stack)), array.mT)
    assert stacked(unstacked(stack)) is stack
    matrix, _ = Numbered()((height, width))
    assert transposed(transposed(matrix)) is matrix
    assert side_by_side([columns(matrix, slice(0, 1)), columns(matrix, slice(1, width))]) is matrix


@quick
@given(st.data())
def test_substituting_leaves_keeps_the_arrangement(data):
    view, array = rearranged(data.draw, Numbered())
    np.testing.assert_array_equal(values_of(substitute(view, lambda leaf: mapped(leaf, np.negative))), -array)


@quick
@given(st.data(), st.booleans())
def test_scattering_puts_each_value_back_and_fills_the_rest(data, fills):
    view, array = rearranged(data.draw, Numbered())
    fill = {"fill": lambda leaf: leaf} if fills else {}
    received = scatter([(view, MemoryTensor("values", -array))], **fill)
    assert received.keys() == set(leaves(view))
    for leaf, found in received.items():
        own = values_of(leaf)
        np.testing.assert_array_equal(values_of(found), np.where(np.isin(own, array), -own, own if fills else 0))


def test_two_values_for_one_place_are_refused():
    numbered = Numbered()
    first, second = numbered((2, 3)).view, numbered((2, 3)).view
    views = concatenated([first, second]), section(second, 3, (1, 3))
    with pytest.raises(ws.SurgeryError, match="both stand for"):
        scatter([(view, mapped(view, np.negative)) for view in views])
