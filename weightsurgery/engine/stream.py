"""The element-wise work that fills output slots: copying, and adding an update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightsurgery.engine.writer import Region
from weightsurgery.linalg.arrays import energy
from weightsurgery.tensors import precision
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import BLOCK, Tensor, not_finite, spans

_SAMPLE = BLOCK // 16
Misses = list[tuple[Values, Values]]


@dataclass(frozen=True)
class Tally:
    """Squared norms, summed over the work done."""

    update: float = 0.0
    """Of the update that was to be written."""
    rounding: float = 0.0
    """Of the difference between that and what the output's dtype holds."""
    shrinkage: float = 0.0
    """Of the plain update, less that of the method's."""
    departure: float = 0.0
    """Of the difference between the method's update and the plain one."""
    compressed: float = 0.0
    """Of the updates that were compressed, before compression."""
    dropped: float = 0.0
    """Of what compression dropped."""
    unrotated: int = 0
    """Not a norm: the layers left in weight space, because their singular vectors are not determined."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


def chunks(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """The ranges in which workers share one tensor."""
    return spans(0, tensor.size, 16 * BLOCK)


def blocks(tensor: Tensor, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cache-sized ranges of whole rows, where rows are short enough: low-rank updates are computed by row."""
    width = tensor.size // tensor.shape[0] if len(tensor.shape) > 1 and tensor.size else 1
    step = BLOCK // width * width or BLOCK
    first = min(stop, start + -start % step)
    yield from spans(start, first, step)
    yield from spans(first, stop, step)


def copy(region: Region, tensor: Tensor, start: int, stop: int, *, finite: bool) -> None:
    """Write part of a tensor unchanged, or converted to its region's dtype. Unless `finite`, it may hold NaN or Inf."""
    dtype = region.dtype
    if dtype == tensor.dtype and not (finite and dtype in precision.FLOATS):
        region.copy(tensor, start, stop)
        return
    for low, high in spans(start, stop):
        values = tensor.values(low, high)
        if not precision.fits(values, dtype) and (finite or not precision.fits(values[np.isfinite(values)], dtype)):
            raise not_finite(tensor, dtype=dtype)
        region.write(low, precision.convert(values, dtype))


def add(region: Region, base: Tensor, update: Tensor, start: int, stop: int, *, own_source: bool) -> Tally:
    """Write part of base + update, rounded once. On the update's own source the result is the tuned tensor exactly."""
    dtype = region.dtype
    work = precision.STORAGE[precision.working(base.dtype, update.dtype, dtype)]
    total = lost = 0.0
    for low, high in blocks(base, start, stop):
        result, change = (each.values(low, high).astype(work, copy=False) for each in (base, update))
        size = energy(change)
        count, weight = _typical(change, size)
        before = result[:count].copy()
        result += change
        if own_source:
            update.restore(result, low, high)
        if not (precision.fits(result, dtype) and (math.isfinite(size) or np.isfinite(change).all())):
            raise not_finite(base, update, dtype=dtype)
        raw = precision.narrow(result, dtype)
        region.write(low, raw)
        total += size
        lost += weight * energy(precision.widen(raw[:count], dtype) - before - change[:count])
    return Tally(update=total, rounding=lost)


def store(region: Region, update: Tensor, start: int, stop: int, source: Tensor | None) -> tuple[Tally, Misses]:
    """Write part of an update itself. Given its own source, also find where adding it back misses the tuned values."""
    dtype, total, misses = region.dtype, 0.0, []
    for low, high in blocks(update, start, stop):
        change = update.values(low, high)
        if not precision.fits(change, dtype):
            raise not_finite(update, dtype=dtype)
        region.write(low, precision.narrow(change, dtype))
        total += energy(change)
        if source is not None:
            rounded = source.values(low, high) + change
            tuned = rounded.copy()
            update.restore(tuned, low, high)
            places = np.flatnonzero(tuned != rounded)
            misses += [(places + low, tuned[places])] if places.size else []
    return Tally(update=total), misses


def _typical(change: Values, size: float) -> tuple[int, float]:
    """How many of a block's first values show its loss to rounding, and the weight that makes them stand for all."""
    if not size:
        return 0, 0.0
    if change.size > 4 * _SAMPLE:
        part = energy(change[:_SAMPLE])
        if 0.8 * size < part * change.size / _SAMPLE < 1.25 * size:
            return _SAMPLE, size / part
    return change.size, 1.0
