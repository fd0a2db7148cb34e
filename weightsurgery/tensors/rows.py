"""Tables whose rows stand for tokens or labels, and views that put those rows in another order."""

import math
from itertools import pairwise

import numpy as np

from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rearrange import Run, stitch
from weightsurgery.tensors.tensor import Shape, Tensor
from weightsurgery.tensors.views import Zeros


def _is_one_row(shape: Shape) -> bool:
    return len(shape) == 2 and shape[0] == 1


def row_count(shape: Shape) -> int:
    """The length of the first axis, past a leading axis of one as in BART's (1, vocabulary) bias."""
    if _is_one_row(shape):
        return shape[1]
    return shape[0] if shape else 0


def same_row_size(first: Tensor, second: Tensor) -> bool:
    return row_count(first.shape) * second.size == row_count(second.shape) * first.size


def pick_rows(*choices: tuple[Tensor, Values], like: Shape | None = None) -> Tensor:
    """Rows picked from several tensors: row i is row picks[i] of the last tensor that has a pick there, else zero.

    A pick of −1 means none. The dtype is the first tensor's, and rows are shaped as in it, or as in `like`.
    """
    first, count = choices[0][0], len(choices[0][1])
    like = like or first.shape
    shape, width = ((1, count), 1) if _is_one_row(like) else ((count, *like[1:]), math.prod(like[1:]))
    tensors = [*(tensor for tensor, _ in choices), Zeros(first, shape)]
    owners, rows = np.full(count, -1), np.arange(count)
    for index, (_, picks) in enumerate(choices):
        owners[picks >= 0], rows[picks >= 0] = index, picks[picks >= 0]
    return stitch(row_runs(tensors, owners, rows, width) or [Run.of(tensors[-1])], shape, first.dtype)


def row_runs(tensors: list[Tensor], owners: Values, rows: Values, width: int) -> list[Run]:
    """The runs in which row i is row `rows[i]` of `tensors[owners[i]]`, for rows of `width` elements."""
    breaks = np.flatnonzero((np.diff(owners) != 0) | (np.diff(rows) != 1)) + 1
    edges = [0, *breaks.tolist(), len(rows)] if len(rows) else []
    return [
        Run(tensors[owners[first]], int(rows[first]) * width, (last - first) * width) for first, last in pairwise(edges)
    ]


def filled_rows(tensor: Tensor, picks: Values, filler: Tensor) -> Tensor:
    """These rows of `tensor`; where a pick is −1, the row that `filler` has in that place."""
    return pick_rows((tensor, picks), (filler, np.where(picks < 0, np.arange(picks.size), -1)))
