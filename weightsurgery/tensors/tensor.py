"""Handles on tensors, which read any flat range of elements on demand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from weightsurgery.errors import SurgeryError
from weightsurgery.tensors import precision
from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.precision import Values

Shape = tuple[int, ...]

# Elements per block of element-wise work: a few blocks stay in a core's cache, and each is long enough
# that threads seldom wait for the interpreter lock.
BLOCK = 1 << 18


def spans(start: int, stop: int, step: int = BLOCK) -> Iterator[tuple[int, int]]:
    """Consecutive ranges of at most `step` that cover [start, stop)."""
    return ((at, min(at + step, stop)) for at in range(start, stop, step))


def is_matrix(shape: Shape) -> bool:
    """Whether a tensor counts as the matrix (first axis, rest). One row or column is a vector."""
    return len(shape) > 1 and shape[0] > 1 and math.prod(shape[1:]) > 1


def matrix_shape(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


class Shaped(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def shape(self) -> Shape: ...


class Tensor(ABC):
    """A tensor whose values are fetched or computed when asked for. `label` names it in messages."""

    def __init__(self, label: str, dtype: str, shape: Shape) -> None:
        self.label, self.dtype, self.shape = label, dtype, shape
        self.size = math.prod(shape)

    @property
    def nbytes(self) -> int:
        return self.size * precision.STORAGE[self.dtype].itemsize

    @property
    def parts(self) -> tuple["Tensor", ...]:
        """The tensors that this one is computed from."""
        return ()

    def file_range(self) -> tuple[OpenFile, int] | None:
        """The file and offset of its bytes, if they lie there in one piece."""
        return None

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        """Another process gets the values, since an open file cannot travel."""
        return MemoryTensor, (self.label, self.raw(0, self.size).reshape(self.shape), self.dtype)

    @abstractmethod
    def values(self, start: int, stop: int) -> Values:
        """Flat elements [start, stop) in the working dtype, in an array that the caller may overwrite."""

    def raw(self, start: int, stop: int) -> Values:
        """Flat elements [start, stop) in storage form, for reading only."""
        return precision.convert(self.values(start, stop), self.dtype)

    def blocks(self) -> Iterator[Values]:
        """All values, a block at a time."""
        return (self.values(start, stop) for start, stop in spans(0, self.size))

    def shared(self) -> Values:
        """All values, flat, for reading only: that saves a copy of a tensor in memory."""
        return self._gathered(0, self.size)

    def _gathered(self, start: int, stop: int) -> Values:
        """Like `values`, for long ranges: what a view needs in between then stays the size of a block."""
        if stop - start <= 4 * BLOCK:
            return self.values(start, stop)
        values = np.empty(stop - start, precision.STORAGE[precision.working(self.dtype)])
        for low, high in spans(start, stop):
            values[low - start : high - start] = self.values(low, high)
        return values

    def restore(self, result: Values, start: int, stop: int) -> None:  # noqa: B027
        """For an update just added to its own source: put the tuned values where rounding missed them."""

    def matrix(self, rows: slice = slice(None)) -> Values:
        """The values as (first axis, rest), or a range of those rows, refusing NaN and Inf."""
        count, width = matrix_shape(self.shape)
        first, last, _ = rows.indices(count)
        values = self._gathered(first * width, last * width)
        if not precision.fits(values, precision.working(self.dtype)):
            raise not_finite(self)
        return values.reshape(last - first, width)


def not_finite(*tensors: Tensor, dtype: str = "F32") -> SurgeryError:
    """The error for a result of `tensors` that does not fit `dtype`. It names the input at fault, if one is."""
    pending = list(tensors)
    while pending:
        tensor = pending.pop(0)
        pending += tensor.parts
        if not tensor.parts and not all(np.isfinite(block).all() for block in tensor.blocks()):
            return SurgeryError(f"{tensor.label} holds NaN or Inf. Repair it, or leave it out with --exclude.")
    return SurgeryError(
        f"The result for {tensors[0].label} overflows {precision.LONG_NAME[dtype]}. "
        "Use a wider --dtype or a lower --scale."
    )


class StoredTensor(Tensor):
    """A byte range of a file."""

    def __init__(self, label: str, dtype: str, shape: Shape, file: OpenFile, offset: int) -> None:
        super().__init__(label, dtype, shape)
        self.file, self.offset = file, offset

    def file_range(self) -> tuple[OpenFile, int]:
        return self.file, self.offset

    def raw(self, start: int, stop: int) -> Values:
        array = np.empty(stop - start, precision.STORAGE[self.dtype])
        self.file.read_into(array, self.offset + start * array.itemsize)
        return array

    def values(self, start: int, stop: int) -> Values:
        return precision.widen(self.raw(start, stop), self.dtype)


class MemoryTensor(Tensor):
    """An array in storage form. It is never written to."""

    def __init__(self, label: str, array: Values, dtype: str | None = None) -> None:
        super().__init__(label, dtype or precision.CODE[array.dtype.name], array.shape)
        self._flat = np.ascontiguousarray(array).reshape(-1)

    def raw(self, start: int, stop: int) -> Values:
        return self._flat[start:stop]

    def shared(self) -> Values:
        return precision.widen(self._flat, self.dtype)

    def values(self, start: int, stop: int) -> Values:
        raw = self.raw(start, stop)
        values = precision.widen(raw, self.dtype)
        return values.copy() if values is raw else values
