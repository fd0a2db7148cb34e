"""Learns where a library's conversion puts each element, by running it on indices in place of values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rearrange import stitch, transposed
from weightsurgery.tensors.rows import row_runs
from weightsurgery.tensors.tensor import Shape, Tensor

Convert = Callable[[list[Any]], dict[str, Any]]
"""From torch tensors to named torch tensors."""

_MOST_ELEMENTS = 1 << 24


def traced(convert: Convert, tensors: Sequence[Tensor], shape_of: Callable[[str], Shape]) -> dict[str, Tensor] | None:
    """The results of `convert(tensors)` as views, of the shapes that `shape_of` gives. None if it computes or fails.

    Most conversions keep rows whole, so one index for each row is tried first: that is cheap at any size.
    """
    width = tensors[0].shape[-1] if tensors[0].shape else 1
    if width and all(len(tensor.shape) > 1 and tensor.shape[-1] == width for tensor in tensors):
        views = _views(convert, tensors, shape_of, width)
        if views is not None:
            return views
    return _views(convert, tensors, shape_of, 1) if sum(tensor.size for tensor in tensors) <= _MOST_ELEMENTS else None


def _views(
    convert: Convert, tensors: Sequence[Tensor], shape_of: Callable[[str], Shape], width: int
) -> dict[str, Tensor] | None:
    """With one index for each `width` elements."""
    import torch

    shapes = [(*tensor.shape[:-1], 1) if width > 1 else tensor.shape for tensor in tensors]
    firsts = np.cumsum([0, *map(math.prod, shapes)])
    stand_ins = [torch.arange(firsts[i], firsts[i + 1]).reshape(shape) for i, shape in enumerate(shapes)]
    try:
        results = {name: (result.double().numpy(), shape_of(name)) for name, result in convert(stand_ins).items()}
    except Exception:  # Whatever a conversion raises, it does not work on these shapes.
        return None
    every = np.concatenate([indices.reshape(-1) for indices, _ in results.values()])
    only_moves = np.array_equal(every, every.round()) and np.unique(every).size == every.size
    if not only_moves or not 0 <= every.min(initial=0) <= every.max(initial=0) < firsts[-1]:
        return None

    def gathered(indices: Values, shape: Shape) -> Tensor:
        flat = indices.reshape(-1).astype(np.int64)
        owners = np.searchsorted(firsts, flat, side="right") - 1
        return stitch(row_runs(list(tensors), owners, flat - firsts[owners], width), shape)

    views = {}
    for name, (indices, shape) in results.items():
        turned = (*shape[:-2], *shape[:-3:-1])
        if (width == 1 and indices.shape == shape) or (
            (*indices.shape[:-1], width * indices.shape[-1]) == shape and indices.shape[-1] == 1
        ):
            views[name] = gathered(indices, shape)
        elif len(shape) > 1 and indices.shape == (*shape[:-2], 1, shape[-1]) and shape[-2] == width:
            views[name] = transposed(gathered(indices, turned))
        else:
            return None
    return views
