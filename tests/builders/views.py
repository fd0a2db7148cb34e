"""Random rearrangements of matrices, each made twice: as a lazy view, and by NumPy."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from weightsurgery.tensors import rearrange
from weightsurgery.tensors.tensor import Tensor


class Both(NamedTuple):
    view: Tensor
    array: np.ndarray


def values_of(tensor):
    return tensor.values(0, tensor.size).reshape(tensor.shape)


def _range_in(draw, length):
    start = draw(st.integers(0, length - 1))
    return slice(start, draw(st.integers(start + 1, length)))


def rearranged(draw, leaf):
    """Up to five cuts, joins and transposes of whole rows and columns. `leaf(shape)` makes each `Both` that goes in."""
    sizes = st.integers(1, 5)
    view, array = leaf((draw(sizes), draw(sizes)))
    for step in draw(
        st.lists(st.sampled_from(["transpose", "rows", "columns", "below", "beside"]), min_size=1, max_size=5)
    ):
        height, width = array.shape
        if step == "transpose":
            view, array = rearrange.transposed(view), array.T
        elif step == "rows":
            rows = _range_in(draw, height)
            view, array = rearrange.section(view, rows.start * width, array[rows].shape), array[rows]
        elif step == "columns":
            chosen = _range_in(draw, width)
            view, array = rearrange.columns(view, chosen), array[:, chosen]
        elif step == "below":
            other = leaf((draw(sizes), width))
            view, array = rearrange.concatenated([view, other.view]), np.vstack([array, other.array])
        else:
            other = leaf((height, draw(sizes)))
            view, array = rearrange.side_by_side([other.view, view]), np.hstack([other.array, array])
    return Both(view, array)
