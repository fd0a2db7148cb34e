"""Finds a tensor's n-th largest magnitude exactly, in constant memory and mostly in one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor, not_finite, spans

_SAMPLE = 1 << 16
_MOST_HELD = 1 << 22

Bracket = tuple[float, float]


@dataclass
class _Census:
    """How the magnitudes other than zero lie against a bracket. The lists go by block."""

    above: int = 0
    at_high: list[int] = field(default_factory=list)
    between: int = 0
    at_low: list[int] = field(default_factory=list)
    held: list[Values] = field(default_factory=list)
    """Those strictly between the ends, or every `stride`-th of them."""
    stride: int = 1


def cut(update: Tensor, count: int, later_wins: bool) -> tuple[float, int]:
    """The count-th largest magnitude, and the flat index that splits its equals into kept and dropped.

    A sample brackets that magnitude, and a pass collects what lies inside. If that is too much to hold, it is the
    sample for a narrower bracket.
    """
    floor, ceiling = 0.0, math.inf
    guesses: list[Bracket] = []
    if update.size > 4 * _SAMPLE:
        starts = np.linspace(0, update.size - 1024, _SAMPLE // 1024).astype(int).tolist()
        sample = np.abs(np.concatenate([update.values(start, start + 1024) for start in starts]))
        guesses = _brackets(sample, count / update.size)
    while True:
        low, high = (min(max(end, floor), ceiling) for end in (guesses.pop() if guesses else (floor, ceiling)))
        found = _census(update, low, high)
        inner = count - found.above - sum(found.at_high)
        if count <= found.above:
            floor = high
        elif inner > found.between + sum(found.at_low):
            if not low:
                return 0.0, 0  # Only zeros are left to drop.
            ceiling = low
        elif 0 < inner <= found.between and found.stride > 1:
            floor, ceiling, guesses = low, high, _brackets(np.concatenate(found.held), inner / found.between)
        else:
            break
    if inner <= 0:
        size, equals, kept = high, found.at_high, count - found.above
    elif inner > found.between:
        size, equals, kept = low, found.at_low, inner - found.between
    else:
        candidates = np.concatenate(found.held)
        candidates.partition(-inner)
        size = float(candidates[-inner])
        equals = [int(np.count_nonzero(block == size)) for block in found.held]
        kept = inner - int(np.count_nonzero(candidates > size))
    return size, _place_of(update, size, equals, sum(equals) - kept if later_wins else kept)


def _brackets(sample: Values, share: float) -> list[Bracket]:
    """A wide and a narrow one around the magnitude that has this share of the sample above it."""
    ordered, middle = np.sort(sample), (1 - share) * sample.size

    def end(offset: float) -> float:
        place = math.floor(middle + offset * sample.size)
        return 0.0 if place < 0 else math.inf if place >= sample.size else float(ordered[place])

    return [(end(-margin), end(margin)) for margin in (0.15, 0.02)]


def _census(update: Tensor, low: float, high: float) -> _Census:
    found = _Census()
    for start, stop in spans(0, update.size):
        sizes = np.abs(update.values(start, stop))
        if not sizes.max() < math.inf:
            raise not_finite(update)
        over = sizes > high
        inside = sizes[np.flatnonzero((sizes >= low if low else sizes > 0) ^ over)]
        below_high = inside[inside < high]
        between = below_high[below_high > low]
        found.above += int(np.count_nonzero(over))
        found.at_high.append(inside.size - below_high.size)
        found.at_low.append(below_high.size - between.size)
        found.between += between.size
        found.held.append(between[:: found.stride].copy())
        if found.between > _MOST_HELD * found.stride:
            found.held, found.stride = [block[::2].copy() for block in found.held], 2 * found.stride
    return found


def _place_of(update: Tensor, size: float, equals: Sequence[int], preceding: int) -> int:
    """The flat index before which lie exactly `preceding` entries of this magnitude; `equals` counts them by block."""
    for (start, stop), found in zip(spans(0, update.size), equals, strict=True):
        if preceding < found:
            return start + int(np.flatnonzero(np.abs(update.values(start, stop)) == size)[preceding])
        preceding -= found
    return update.size
