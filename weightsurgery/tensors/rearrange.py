"""Views that only move elements about: slices, joins and transposes.

Two layouts of one model differ by such views. A view can be rebuilt over other tensors (`substitute`), and run
backwards (`scatter`), so an update follows its weight from one layout into another.
"""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from weightsurgery.errors import SurgeryError
from weightsurgery.tensors import precision
from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Shape, Tensor
from weightsurgery.tensors.views import ComputedWhole, View, Zeros, by_rows


class Run(NamedTuple):
    """`length` consecutive elements of a tensor, from the flat index `start`."""

    tensor: Tensor
    start: int
    length: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Run":
        return cls(tensor, 0, tensor.size)


Delivery = tuple[Tensor, int, Run]
"""A tensor, a flat index in it, and the values that belong there."""


class Rearranged(View):
    """Each element is one element of a part. It has its parts' dtype if they share one."""

    def __init__(self, *parts: Tensor, shape: Shape, dtype: str | None = None) -> None:
        super().__init__(*parts, shape=shape, dtype=dtype or _common_dtype(parts))
        self.depth: int = 1 + max((part.depth for part in parts if isinstance(part, Rearranged)), default=0)

    @abstractmethod
    def over(self, parts: Sequence[Tensor]) -> Tensor:
        """The same arrangement of other tensors, shaped as this one's parts."""

    @abstractmethod
    def undo(self, values: Tensor) -> Iterator[Delivery]:
        """Where in the parts the elements of a tensor of this shape belong."""


class Stitched(Rearranged):
    """Runs of other tensors, one after another. Make one with `stitch`."""

    def __init__(self, runs: Sequence[Run], shape: Shape, dtype: str | None) -> None:
        super().__init__(*dict.fromkeys(run.tensor for run in runs), shape=shape, dtype=dtype)
        self.runs, self.starts = runs, [0, *accumulate(run.length for run in runs)]

    def runs_in(self, start: int, stop: int) -> Iterator[tuple[slice, Run]]:
        """The runs that make up [start, stop), each with its place in that range."""
        index, at = bisect_right(self.starts, start) - 1, start
        while at < stop:
            run, end = self.runs[index], min(stop, self.starts[index + 1])
            yield slice(at - start, end - start), Run(run.tensor, run.start + at - self.starts[index], end - at)
            index, at = index + 1, end

    def _read(self, start: int, stop: int, dtype: str, read: Callable[[Tensor, int, int], Values]) -> Values:
        runs = self.runs_in(start, stop)
        blocks = [read(run.tensor, run.start, run.start + run.length) for _, run in runs]
        if len(blocks) == 1:
            return blocks[0].astype(precision.STORAGE[dtype], copy=False)
        return (
            np.concatenate(blocks, dtype=precision.STORAGE[dtype]) if blocks else np.empty(0, precision.STORAGE[dtype])
        )

    def values(self, start: int, stop: int) -> Values:
        return self._read(start, stop, precision.working(self.dtype), lambda part, *span: part.values(*span))

    def raw(self, start: int, stop: int) -> Values:
        def stored(part: Tensor, *span: int) -> Values:
            return part.raw(*span) if part.dtype == self.dtype else precision.convert(part.values(*span), self.dtype)

        return self._read(start, stop, self.dtype, stored)

    def file_range(self) -> tuple[OpenFile, int] | None:
        run = self.runs[0]
        found = run.tensor.file_range() if len(self.runs) == 1 and run.tensor.dtype == self.dtype else None
        return found and (found[0], found[1] + run.start * precision.STORAGE[self.dtype].itemsize)

    def restore(self, result: Values, start: int, stop: int) -> None:
        for place, run in self.runs_in(start, stop):
            run.tensor.restore(result[place], run.start, run.start + run.length)

    def over(self, parts: Sequence[Tensor]) -> Tensor:
        swapped = dict(zip(self.parts, parts, strict=True))
        return stitch((run._replace(tensor=swapped[run.tensor]) for run in self.runs), self.shape)

    def undo(self, values: Tensor) -> Iterator[Delivery]:
        for at, run in zip(self.starts, self.runs, strict=False):
            yield run.tensor, run.start, Run(values, at, run.length)


class Transposed(Rearranged, ComputedWhole):
    """A matrix's transpose. Make one with `transposed`."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__(matrix, shape=matrix.shape[::-1])

    def compute(self) -> Values:
        return self.parts[0].shared().reshape(self.parts[0].shape).T

    def over(self, parts: Sequence[Tensor]) -> Tensor:
        return transposed(parts[0])

    def undo(self, values: Tensor) -> Iterator[Delivery]:
        yield self.parts[0], 0, Run.of(transposed(values))


class Columns(View):
    """A range of a matrix's columns. Make one with `columns`."""

    def __init__(self, matrix: Tensor, chosen: slice) -> None:
        super().__init__(matrix, shape=(matrix.shape[0], chosen.stop - chosen.start), dtype=matrix.dtype)
        self.chosen = chosen

    def _rows(self, first: int, last: int) -> Values:
        width = self.parts[0].shape[1]
        return self.read(0, first * width, last * width).reshape(-1, width)[:, self.chosen]

    def values(self, start: int, stop: int) -> Values:
        return by_rows(self._rows, self.shape[1], start, stop)

    def restore(self, result: Values, start: int, stop: int) -> None:
        rows, inner = np.divmod(np.arange(start, stop), self.shape[1])
        _restore_at(self.parts[0], rows * self.parts[0].shape[1] + self.chosen.start + inner, result)


class SideBySide(Rearranged):
    """Matrices of one height, joined along their columns. Make one with `side_by_side`."""

    def __init__(self, *parts: Tensor) -> None:
        edges = [0, *accumulate(part.shape[1] for part in parts)]
        super().__init__(*parts, shape=(parts[0].shape[0], edges[-1]))
        self.ranges = list(map(slice, edges, edges[1:]))

    def _rows(self, first: int, last: int) -> Values:
        widths = enumerate(part.shape[1] for part in self.parts)
        return np.hstack([self.read(part, first * width, last * width).reshape(-1, width) for part, width in widths])

    def values(self, start: int, stop: int) -> Values:
        return by_rows(self._rows, self.shape[1], start, stop)

    def restore(self, result: Values, start: int, stop: int) -> None:
        first, last = start // self.shape[1], -(-stop // self.shape[1])
        rows = np.zeros((last - first, self.shape[1]), result.dtype)
        inside = rows.reshape(-1)[start - first * self.shape[1] :][: result.size]
        inside[:] = result
        for part, chosen in zip(self.parts, self.ranges, strict=True):
            own = rows[:, chosen].flatten()
            part.restore(own, first * part.shape[1], last * part.shape[1])
            rows[:, chosen] = own.reshape(last - first, -1)
        result[:] = inside

    def over(self, parts: Sequence[Tensor]) -> Tensor:
        return side_by_side(parts)

    def undo(self, values: Tensor) -> Iterator[Delivery]:
        for part, chosen in zip(self.parts, self.ranges, strict=True):
            yield part, 0, Run.of(columns(values, chosen))


def _restore_at(update: Tensor, places: Values, result: Values) -> None:
    """`Tensor.restore` for ascending flat indices that are not consecutive."""
    if places.size:
        start, stop = int(places[0]), int(places[-1]) + 1
        block = np.zeros(stop - start, result.dtype)
        block[places - start] = result
        update.restore(block, start, stop)
        result[:] = block[places - start]


def _common_dtype(parts: Iterable[Tensor]) -> str:
    dtypes = {part.dtype for part in parts if not isinstance(part, Zeros)}
    return dtypes.pop() if len(dtypes) == 1 else precision.working(*dtypes)


def stitch(runs: Iterable[Run], shape: Shape, dtype: str | None = None) -> Tensor:
    """The runs as one tensor, as simply as they allow: splitting a tensor and joining it gives that very tensor."""
    listed, joined = list(runs), list[Run]()
    for outer in listed:
        nested = (
            outer.tensor.runs_in(outer.start, outer.start + outer.length)
            if isinstance(outer.tensor, Stitched)
            else None
        )
        for run in [outer] if nested is None else (run for _, run in nested):
            last = joined[-1] if joined else None
            if last and last.tensor is run.tensor and last.start + last.length == run.start:
                joined[-1] = last._replace(length=last.length + run.length)
            elif run.length:
                joined.append(run)
    dtype = dtype or _common_dtype(run.tensor for run in listed)
    if all(isinstance(run.tensor, Zeros) for run in joined):
        return Zeros(listed[0].tensor, shape, dtype)
    first = joined[0]
    is_whole = len(joined) == 1 and first == Run.of(first.tensor)
    if is_whole and first.tensor.shape == shape and first.tensor.dtype == dtype:
        return first.tensor
    return Stitched(joined, shape, dtype)


def section(tensor: Tensor, start: int, shape: Shape) -> Tensor:
    """The elements from the flat index `start` on, in this shape."""
    return stitch([Run(tensor, start, math.prod(shape))], shape)


def unstacked(tensor: Tensor) -> list[Tensor]:
    """The tensor's slices along its first axis."""
    inner = tensor.shape[1:]
    return [section(tensor, index * math.prod(inner), inner) for index in range(tensor.shape[0])]


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Equally shaped tensors along a new first axis."""
    return stitch(map(Run.of, parts), (len(parts), *parts[0].shape))


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """Tensors joined along their first axis."""
    return stitch(map(Run.of, parts), (sum(part.shape[0] for part in parts), *parts[0].shape[1:]))


def transposed(tensor: Tensor) -> Tensor:
    """A matrix, or each of a stack of matrices, transposed."""
    if isinstance(tensor, Zeros):
        return Zeros(tensor, (*tensor.shape[:-2], *tensor.shape[:-3:-1]))
    if len(tensor.shape) > 2:
        return stacked([transposed(matrix) for matrix in unstacked(tensor)])
    return tensor.parts[0] if isinstance(tensor, Transposed) else Transposed(tensor)


def columns(matrix: Tensor, chosen: slice) -> Tensor:
    if isinstance(matrix, Zeros):
        return Zeros(matrix, (matrix.shape[0], chosen.stop - chosen.start))
    if isinstance(matrix, SideBySide) and chosen in matrix.ranges:
        return matrix.parts[matrix.ranges.index(chosen)]
    return Columns(matrix, chosen)


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    joined = SideBySide(*parts)
    if all(isinstance(part, Zeros) for part in parts):
        return Zeros(joined)
    origins = [(part.parts[0], part.chosen) for part in parts if isinstance(part, Columns)]
    is_one_matrix = origins and origins == [(origins[0][0], chosen) for chosen in joined.ranges]
    return origins[0][0] if is_one_matrix and origins[0][0].shape == joined.shape else joined


def leaves(view: Tensor) -> list[Tensor]:
    """The tensors that a view rearranges, or the tensor itself if it is no such view."""
    if not isinstance(view, Rearranged):
        return [view]
    return list(dict.fromkeys(leaf for part in view.parts for leaf in leaves(part)))


def substitute(view: Tensor, swap: Callable[[Tensor], Tensor]) -> Tensor:
    """The same arrangement, of `swap(leaf)` in place of each leaf."""
    if not isinstance(view, Rearranged):
        return swap(view)
    return view.over([substitute(part, swap) for part in view.parts])


def scatter(pairs: Iterable[tuple[Tensor, Tensor]], fill: Callable[[Tensor], Tensor] = Zeros) -> dict[Tensor, Tensor]:
    """From pairs of a view and values of its shape, the values that each of the views' leaves gets.

    Elements of a leaf that no view covers come from `fill(leaf)`.
    """
    received: dict[Tensor, list[tuple[int, Run]]] = {}
    for view, values in pairs:
        received.setdefault(view, []).append((0, Run.of(values)))
    while views := [view for view in received if isinstance(view, Rearranged)]:
        deepest = max(view.depth for view in views)  # A view is undone only once all that use it have been.
        for view in (view for view in views if view.depth == deepest):
            for part, at, run in view.undo(_assembled(view, received.pop(view), fill)):
                received.setdefault(part, []).append((at, run))
    return {leaf: _assembled(leaf, runs, fill) for leaf, runs in received.items()}


def _assembled(home: Tensor, placed: list[tuple[int, Run]], fill: Callable[[Tensor], Tensor]) -> Tensor:
    filler, runs, end = fill(home), list[Run](), 0
    for at, run in sorted(placed, key=lambda each: each[0]):
        if isinstance(run.tensor, Zeros):
            continue
        if at < end:
            raise SurgeryError(
                f"{run.tensor.label} and {runs[-1].tensor.label} both stand for {home.label}. "
                "Leave one out with --exclude."
            )
        runs += [Run(filler, end, at - end), run]
        end = at + run.length
    runs.append(Run(filler, end, home.size - end))
    return stitch([run for run in runs if run.length] or runs, home.shape)
