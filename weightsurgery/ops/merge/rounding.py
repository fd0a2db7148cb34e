"""Takes out of a low-rank update the noise that 16-bit checkpoints put on it.

Precision is judged by values, not by dtypes, so it is also seen in an upcast copy and in an extracted residual.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from weightsurgery.delta.delta import WeightDelta
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.linalg.arrays import Put, like
from weightsurgery.linalg.noise import Signal, low_rank_signal
from weightsurgery.tensors import precision
from weightsurgery.tensors.compare import sample
from weightsurgery.tensors.matrices import upright
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rows import pick_rows
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Mapped, Sum, Weighted

# For each 16-bit format, coarsest first: its significant bits, and its smallest normal number.
_FORMATS = {"BF16": (8, 2.0**-126), "F16": (11, 2.0**-14)}
# Rounding noise has very nearly the energy predicted for it. Anything fainter is part of the update.
_WHOLE_NOISE = 0.9

Term = tuple[Tensor, float]
"""The variance of a rounding error, and the factor by which that error enters an update."""


def without_rounding(
    update: Tensor, entries: Sequence[WeightDelta | None], factors: Sequence[float], put: Put
) -> Tensor:
    """`update` without rounding noise if it is of low rank beneath that, and else as it is.

    It is the sum of the updates of `entries`, which share a source, each times its factor.
    """
    of_tuned: list[Term] = []
    of_source: Tensor | None = None
    source_factor = 0.0
    for entry, factor in zip(entries, factors, strict=True):
        # Factors and bands were never a difference of rounded weights.
        if not (factor and entry and entry.update and entry.update.streams) or entry.update.factors:
            continue
        if variance := _variance(entry, entry.source, entry.update) or _variance(entry, entry.update):
            of_tuned.append((variance, factor))
        of_source, source_factor = of_source or _variance(entry, entry.source), source_factor + factor

    signal = _signal(update, of_tuned, put) if of_tuned else None
    if signal is None and of_source:
        # The source's own rounding is in the update only if tuning began from finer weights than these.
        signal = _signal(update, [*of_tuned, (of_source, source_factor)], put)
        if signal and not of_tuned and signal.noise_level < _WHOLE_NOISE:
            return update
    if signal is None:
        return update
    tall = upright(update, put)
    long, short = tall.times(signal.analysis, prototype=tall.prototype), like(signal.synthesis, tall.prototype)
    return LowRank.of(update, short.T, long.T) if tall.turned else LowRank.of(update, long, short)


def _signal(update: Tensor, noise: Sequence[Term], put: Put) -> Signal | None:
    variance = Weighted([each for each, _ in noise], [factor**2 for _, factor in noise])
    return low_rank_signal(upright(update, put), upright(variance, put))


def _variance(entry: WeightDelta, *terms: Tensor) -> Tensor | None:
    """Of the rounding error of each element of Σ terms, in the target's order; None if it has more than 16 bits."""
    dtype = _coarsest_format([sample(term) for term in terms])
    if dtype is None:
        return None
    variance = Mapped(partial(_rounding_variance, dtype), Sum(*terms))
    return variance if entry.rows is None else pick_rows((variance, entry.rows))


def _coarsest_format(terms: Sequence[Values]) -> str | None:
    """The 16-bit format that holds the sum of these samples, wherever the last one is not zero."""
    stacked = np.stack(terms)[:, terms[-1] != 0]
    values, slack = stacked.sum(0), 2.0**-22 * np.abs(stacked).max(0)  # An update has float32's own rounding.
    for dtype in _FORMATS:
        if values.size and precision.fits(values, dtype):
            rounded = precision.widen(precision.narrow(values, dtype), dtype)
            if np.mean(np.abs(rounded - values) <= slack) > 0.9:
                return dtype
    return None


def _rounding_variance(dtype: str, _: int, values: Values) -> Values:
    """step² / 12, where step is the format's spacing at each value."""
    bits, smallest = _FORMATS[dtype]
    exponents = np.frexp(np.maximum(np.abs(values), smallest))[1]
    return np.ldexp(values.dtype.type(1 / 12), 2 * (exponents - bits))  # type: ignore[no-any-return]
