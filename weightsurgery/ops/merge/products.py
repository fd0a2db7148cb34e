"""Inner products of tensors that are too large to hold."""

from collections.abc import Sequence

import numpy as np

from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import BLOCK, Tensor, spans


def inner_products(parts: Sequence[Tensor], width: int | None = None) -> Values:
    """Of every pair, over the whole tensors or over each run of `width` elements; (runs, n, n)."""
    found = []
    for start, stop in spans(0, parts[0].size, max(1, BLOCK // width) * width if width else BLOCK):
        blocks = [part.values(start, stop).reshape(-1, width or stop - start) for part in parts]
        runs = np.stack(blocks, 1, dtype=np.float64)
        found.append(runs @ runs.mT)
    return np.concatenate(found) if width else np.sum(found, 0)
