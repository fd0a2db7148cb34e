"""Updates with some entries dropped, as TIES, breadcrumbs, DARE and DELLA drop them. None is ever held whole."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.tensor import Tensor, not_finite, spans
from weightsurgery.checkpoint.views import Scaled, View
from weightsurgery.errors import SurgeryError

Mask = Callable[[Values, int], Values]
"""Which of a block's values to keep, given the flat index of its first."""
_SAMPLE = 1 << 16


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
    size, place = _cut(update, count, later_wins) if count > 0 else (math.inf, 0)

    def mask(values: Values, start: int) -> Values:
        sizes, split = np.abs(values), min(max(place - start, 0), values.size)
        kept = np.empty(values.size, bool)
        for part, inclusive in ((slice(split), not later_wins), (slice(split, None), later_wins)):
            (np.greater_equal if inclusive else np.greater)(sizes[part], size, out=kept[part])
        return kept

    return mask


def _cut(update: Tensor, count: int, later_wins: bool) -> tuple[float, int]:
    """The count-th largest magnitude, and the flat index that splits its equals into kept and dropped.

    A sample brackets that magnitude, and one pass collects only what lies inside the bracket.
    """
    brackets = [(0.0, math.inf)]
    if update.size > 4 * _SAMPLE:
        starts = np.linspace(0, update.size - 1024, _SAMPLE // 1024).astype(int).tolist()
        sample = np.sort(np.abs(np.concatenate([update.values(start, start + 1024) for start in starts])))
        for margin in (0.15, 0.02):
            low, high = (1 - count / update.size + sign * margin for sign in (-1, 1))
            brackets.append(
                (sample[int(low * _SAMPLE)] if low > 0 else 0.0, sample[int(high * _SAMPLE)] if high < 1 else math.inf)
            )
    for low, high in reversed(brackets):
        above, inside = 0, []
        for start, stop in spans(0, update.size):
            sizes = np.abs(update.values(start, stop))
            if not sizes.max() < math.inf:
                raise not_finite(update)
            over = sizes > high
            above += int(np.count_nonzero(over))
            inside.append(sizes[np.flatnonzero((sizes >= low if low else sizes > 0) ^ over)])
        candidates, wanted = np.concatenate(inside), count - above
        if wanted > candidates.size and not low:
            return 0.0, 0  # Only zeros are left to drop.
        if 0 < wanted <= candidates.size:
            candidates.partition(-wanted)
            size = float(candidates[-wanted])
            equals = [int(np.count_nonzero(block == size)) for block in inside]
            kept = wanted - int(np.count_nonzero(candidates > size))
            return size, _place_of(update, size, equals, sum(equals) - kept if later_wins else kept)
    raise AssertionError("the widest bracket holds everything")


def _place_of(update: Tensor, size: float, equals: Sequence[int], preceding: int) -> int:
    """The flat index before which lie exactly `preceding` entries of this magnitude; `equals` counts them by block."""
    for (start, stop), found in zip(spans(0, update.size), equals, strict=True):
        if preceding < found:
            return start + int(np.flatnonzero(np.abs(update.values(start, stop)) == size)[preceding])
        preceding -= found
    return update.size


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
