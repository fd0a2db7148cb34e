"""Tensors computed block by block from other tensors."""

import math
from collections.abc import Iterator

import numpy as np

from weightsurgery.checkpoint import precision
from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.tensor import Shape, Shaped, Tensor


class View(Tensor):
    """A tensor computed from `parts`, in their working dtype and with the first one's label and shape."""

    def __init__(self, *parts: Tensor, shape: Shape | None = None) -> None:
        dtype = precision.working(*(part.dtype for part in parts))
        super().__init__(parts[0].label, dtype, parts[0].shape if shape is None else shape)
        self._parts = parts

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self._parts

    def read(self, part: int, start: int, stop: int) -> Values:
        """A part's values in this view's dtype."""
        return self._parts[part].values(start, stop).astype(precision.STORAGE[self.dtype], copy=False)


class Difference(View):
    """Difference(tuned, source) is tuned − source."""

    def values(self, start: int, stop: int) -> Values:
        values = self.read(0, start, stop)
        values -= self.read(1, start, stop)
        return values

    def restore(self, result: Values, start: int, stop: int) -> None:
        result[:] = self.read(0, start, stop)


class Sum(View):
    def values(self, start: int, stop: int) -> Values:
        values = self.read(0, start, stop)
        values += self.read(1, start, stop)
        return values


class Updated(Sum):
    """Updated(source, update) is the tuned tensor exactly, for the update's own source."""

    def values(self, start: int, stop: int) -> Values:
        update = self.parts[1]
        if isinstance(update, Difference) and update.dtype == self.dtype:
            return update.read(0, start, stop)
        values = super().values(start, stop)
        update.restore(values, start, stop)
        return values


class Scaled(View):
    def __init__(self, tensor: Tensor, factor: float) -> None:
        super().__init__(tensor)
        self._factor = factor

    def values(self, start: int, stop: int) -> Values:
        values = self.read(0, start, stop)
        values *= self._factor
        return values


class Zeros(Tensor):
    def __init__(self, like: Shaped) -> None:
        super().__init__(like.label, "F32", like.shape)

    def values(self, start: int, stop: int) -> Values:
        return np.zeros(stop - start, np.float32)


def row_count(shape: Shape) -> int:
    """The length of the first axis, past a leading axis of one as in BART's (1, vocabulary) bias."""
    return shape[-1] if len(shape) == 2 and shape[0] == 1 else shape[0] if shape else 0


class Rows(Tensor):
    """Rows picked from several tensors: row i is row picks[p][i] of the last part p that has one, else zero.

    A pick of −1 means none. The dtype is the first part's, and rows are shaped as in it, or as in `like`.
    """

    def __init__(self, *choices: tuple[Tensor, Values], like: Shape | None = None) -> None:
        first, count = choices[0][0], len(choices[0][1])
        shape = like or first.shape
        flat = len(shape) == 2 and shape[0] == 1
        super().__init__(first.label, first.dtype, (1, count) if flat else (count, *shape[1:]))
        self._parts = tuple(tensor for tensor, _ in choices)
        self._width = 1 if flat else math.prod(shape[1:])
        self._part, self._row = np.full(count, -1), np.arange(count)
        for index, (_, picks) in enumerate(choices):
            self._part[picks >= 0], self._row[picks >= 0] = index, picks[picks >= 0]
        self._breaks = np.flatnonzero((np.diff(self._part) != 0) | (np.diff(self._row) != 1)) + 1

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self._parts

    def _runs(self, start: int, stop: int) -> Iterator[tuple[Tensor, slice, int, int]]:
        """Each stretch of [start, stop) that is contiguous in one part: the part, where it goes, its range there."""
        at = start
        while at < stop:
            row = at // self._width
            following = int(np.searchsorted(self._breaks, row, side="right"))
            end = min(stop, int(self._breaks[following]) * self._width) if following < len(self._breaks) else stop
            shift = (int(self._row[row]) - row) * self._width
            if self._part[row] >= 0:
                yield self._parts[self._part[row]], slice(at - start, end - start), at + shift, end + shift
            at = end

    def values(self, start: int, stop: int) -> Values:
        values = np.zeros(stop - start, precision.STORAGE[precision.working(self.dtype)])
        for part, place, low, high in self._runs(start, stop):
            values[place] = part.values(low, high)
        return values

    def restore(self, result: Values, start: int, stop: int) -> None:
        for part, place, low, high in self._runs(start, stop):
            part.restore(result[place], low, high)


def filled_rows(tensor: Tensor, picks: Values, filler: Tensor) -> Rows:
    """These rows of `tensor`; where a pick is −1, the row that `filler` has in that place."""
    return Rows((tensor, picks), (filler, np.where(picks < 0, np.arange(picks.size), -1)))
