"""Updates with some entries dropped, as TIES, breadcrumbs, DARE and DELLA drop them. None is ever held whole."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from weightsurgery.errors import SurgeryError
from weightsurgery.ops.merge.threshold import cut
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor, spans
from weightsurgery.tensors.views import Scaled, View

Mask = Callable[[Values, int], Values]
"""Which of a block's values to keep, given the flat index of its first."""


class Masked(View):
    def __init__(self, update: Tensor, mask: Mask) -> None:
        super().__init__(update)
        self._mask = mask

    def values(self, start: int, stop: int) -> Values:
        values = self.read(0, start, stop)
        values *= self._mask(values, start)
        return values


def masked(update: Tensor, mask: Mask, *, rescale: bool) -> Tensor:
    """With `rescale`, what is left has the L1 norm of the whole."""
    before = after = 0.0
    for start, stop in spans(0, update.size) if rescale else ():
        values = update.values(start, stop)
        kept, sizes = mask(values, start), np.abs(values)
        before, after = before + float(sizes.sum()), after + float((sizes * kept).sum())
    return Scaled(Masked(update, mask), before / after) if min(before, after) >= 1e-7 else Masked(update, mask)


def largest(update: Tensor, count: int, *, later_wins: bool = False) -> Mask:
    """The `count` largest magnitudes. Among equals, which 16-bit updates have many of, place decides."""
    size, place = cut(update, count, later_wins) if count > 0 else (math.inf, 0)

    def mask(values: Values, start: int) -> Values:
        sizes, split = np.abs(values), min(max(place - start, 0), values.size)
        kept = np.empty(values.size, bool)
        for part, inclusive in ((slice(split), not later_wins), (slice(split, None), later_wins)):
            (np.greater_equal if inclusive else np.greater)(sizes[part], size, out=kept[part])
        return kept

    return mask


def without_outliers(update: Tensor, density: float, gamma: float) -> Mask:
    """Breadcrumbs: the share `density` just below the largest share `gamma`."""
    kept = int(density * update.size)
    upto = min(update.size, kept + int(gamma * update.size))
    outer, inner = (largest(update, count, later_wins=True) for count in (upto, upto - kept))
    return lambda values, start: outer(values, start) ^ inner(values, start)


def _draws(seed: Sequence[int], start: int, count: int) -> Values:
    """Uniform 16-bit draws for flat elements from `start` on.

    They do not depend on how the tensor is cut into blocks.
    """
    generator = np.random.PCG64(seed).advance(start // 4)
    return generator.random_raw(count // 4 + 2).view(np.uint16)[start % 4 :][:count]


def at_random(density: float, seed: Sequence[int]) -> Mask:
    """DARE: each entry with the probability `density`."""
    return lambda values, start: _draws(seed, start, values.size) < round(density * 65536)


def by_rank(update: Tensor, density: float, epsilon: float, seed: Sequence[int]) -> Mask:
    """DELLA: with probabilities from density − epsilon for a row's smallest entry to density + epsilon for its
    largest.
    """
    if density > 0 and not (density - epsilon > 0 and density + epsilon < 1):
        raise SurgeryError(f"density ± epsilon must lie between 0 and 1, but is {density} ± {epsilon}. Lower epsilon.")
    row = update.shape[1:] if len(update.shape) > 1 else (update.size,)
    width = math.prod(row)
    odds = (
        np.linspace(density - epsilon, density + epsilon, row[0])
        if row[0] > 1 and density
        else np.full(row[0], density)
    )
    limits = (65536 * odds).astype(np.float32).reshape(1, -1, *[1] * (len(row) - 1))

    def mask(values: Values, start: int) -> Values:
        first, last = start // width * width, -(-(start + values.size) // width) * width
        rows = np.abs(values if last - first == values.size else update.values(first, last)).reshape(-1, *row)
        chances = np.empty(rows.shape, np.float32)
        np.put_along_axis(chances, rows.argsort(1), limits, 1)
        return _draws(seed, start, values.size) < chances.reshape(-1)[start - first :][: values.size]

    return mask
