"""Tensors computed block by block from other tensors."""

import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from weightsurgery.tensors import precision
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import MemoryTensor, Shape, Shaped, Tensor


class View(Tensor):
    """A tensor computed from `parts`. By default it has their working dtype, and the first one's shape."""

    def __init__(self, *parts: Tensor, shape: Shape | None = None, dtype: str | None = None) -> None:
        dtype = dtype or precision.working(*(part.dtype for part in parts))
        super().__init__(parts[0].label, dtype, parts[0].shape if shape is None else shape)
        self._parts = parts

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self._parts

    def read(self, part: int, start: int, stop: int) -> Values:
        """A part's values in this view's working dtype."""
        working = precision.STORAGE[precision.working(self.dtype)]
        return self._parts[part].values(start, stop).astype(working, copy=False)


class Difference(View):
    """Difference(tuned, source) is tuned − source."""

    def values(self, start: int, stop: int) -> Values:
        values = self.read(0, start, stop)
        values -= self.read(1, start, stop)
        return values

    def restore(self, result: Values, start: int, stop: int) -> None:
        result[:] = self.read(0, start, stop)


class Weighted(View):
    """Σ wᵢ xᵢ."""

    def __init__(self, parts: Sequence[Tensor], weights: Sequence[float]) -> None:
        super().__init__(*parts)
        self.weights = weights

    def term(self, index: int, start: int, stop: int) -> Values:
        values = self.read(index, start, stop)
        if self.weights[index] != 1:
            values *= self.weights[index]
        return values

    def values(self, start: int, stop: int) -> Values:
        total = self.term(0, start, stop)
        for index in range(1, len(self.parts)):
            total += self.term(index, start, stop)
        return total


class Sum(Weighted):
    def __init__(self, *parts: Tensor) -> None:
        super().__init__(parts, [1] * len(parts))


class Scaled(Weighted):
    def __init__(self, tensor: Tensor, factor: float) -> None:
        super().__init__([tensor], [factor])


class Updated(Sum):
    """Updated(source, update) is the tuned tensor exactly, for the update's own source."""

    def values(self, start: int, stop: int) -> Values:
        values = super().values(start, stop)
        self.parts[1].restore(values, start, stop)
        return values


class Mapped(View):
    """An element-wise function of tensors. It also gets the flat index of the block's first element."""

    def __init__(self, function: Callable[..., Values], *parts: Tensor) -> None:
        super().__init__(*parts)
        self._function = function

    def values(self, start: int, stop: int) -> Values:
        blocks = [self.read(index, start, stop) for index in range(len(self.parts))]
        return self._function(start, *blocks).astype(blocks[0].dtype, copy=False)


class Zeros(Tensor):
    def __init__(self, like: Shaped, shape: Shape | None = None, dtype: str = "F32") -> None:
        super().__init__(like.label, dtype, like.shape if shape is None else shape)

    def values(self, start: int, stop: int) -> Values:
        return np.zeros(stop - start, precision.STORAGE[precision.working(self.dtype)])


class RealPairs(View):
    """A complex tensor as floats, with its real and imaginary parts along a last axis of two."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor, shape=(*tensor.shape, 2), dtype="F32")

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return ()  # Its own values are the ones to search for NaN: the complex tensor has only bytes.

    def values(self, start: int, stop: int) -> Values:
        floats = self._parts[0].raw(start // 2, -(-stop // 2)).view(np.float32)
        return floats[start % 2 :][: stop - start].copy()


def as_real(tensor: Tensor) -> Tensor:
    return RealPairs(tensor) if tensor.dtype == "C64" else tensor


def as_complex(pairs: Tensor) -> Tensor:
    """The inverse of `RealPairs`, in memory."""
    floats = pairs.shared().astype(np.float32)
    return MemoryTensor(pairs.label, floats.view(np.complex64).reshape(pairs.shape[:-1]))


def by_rows(rows: Callable[[int, int], Values], width: int, start: int, stop: int) -> Values:
    """Flat elements [start, stop) of a matrix that can only be computed by whole rows."""
    first, last = start // width, -(-stop // width)
    return rows(first, last).reshape(-1)[start - first * width : stop - first * width]


class _Remembered(threading.local):
    def __init__(self) -> None:
        self.arrays: weakref.WeakKeyDictionary[Tensor, Values] = weakref.WeakKeyDictionary()


class ComputedWhole(Tensor):
    """A tensor that can only be computed all at once. Each thread remembers the few that it read last."""

    _remembered = _Remembered()
    _MOST_REMEMBERED = 6

    @abstractmethod
    def compute(self) -> Values:
        """All values, in the working dtype."""

    def shared(self) -> Values:
        arrays = self._remembered.arrays
        flat = arrays.pop(self) if self in arrays else self.compute().reshape(-1)
        arrays[self] = flat
        if len(arrays) > self._MOST_REMEMBERED:
            del arrays[next(iter(arrays))]
        return flat

    def values(self, start: int, stop: int) -> Values:
        return self.shared()[start:stop].copy()
