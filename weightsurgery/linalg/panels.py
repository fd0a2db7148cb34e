"""Matrices that are read a panel of rows at a time, and their products. Only small results are held whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from weightsurgery.linalg.arrays import Array, energy, like, namespace
from weightsurgery.linalg.sharing import share

# A panel has enough rows for BLAS to run at full speed, and enough elements for Python's share not to show.
PANEL_ROWS, PANEL_SIZE = 2048, 1 << 21
TILE = 1024
KEPT_SIZE = 1 << 26

Rows = Callable[[slice], Array]


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _tiles(length: int, prototype: Array) -> list[slice]:
    """The parts in which CPU workers share a product. A GPU takes it whole."""
    return _slices(length, TILE if isinstance(prototype, np.ndarray) else max(length, 1))


@dataclass(frozen=True)
class Panels:
    """An (m, k) matrix. `open` starts a pass over it; the rows that it gives are for reading only."""

    shape: tuple[int, int]
    prototype: Array
    """Any array of its dtype, on its device."""
    open: Callable[[], Rows]
    turned: bool = False
    """It stands for its transpose: a wide layer is worked on as a tall one."""
    direct: bool = False
    """Asking for all its rows at once takes no more memory than the result."""

    @classmethod
    def of(cls, matrix: Array, *, turned: bool = False) -> "Panels":
        return cls((matrix.shape[0], matrix.shape[1]), matrix, lambda: matrix.__getitem__, turned, direct=True)

    @classmethod
    def upright(cls, matrix: Array) -> "Panels":
        """The matrix or its transpose, whichever is tall."""
        return cls.of(matrix.T, turned=True) if matrix.shape[0] < matrix.shape[1] else cls.of(matrix)

    def restored(self, matrix: Array) -> Array:
        """A matrix of this orientation in the layer's own, or the reverse."""
        return matrix.T if self.turned else matrix

    @property
    def spans(self) -> list[slice]:
        return _slices(self.shape[0], max(PANEL_ROWS, PANEL_SIZE // max(self.shape[1], 1)))

    def __iter__(self) -> Iterator[Array]:
        return map(self.open(), self.spans)

    def mapped(self, function: Callable[[Array], Array], prototype: Array | None = None) -> "Panels":
        """With a function that keeps the shape applied to each panel, on every pass. `prototype` has its dtype."""

        def start() -> Rows:
            rows = self.open()
            return lambda span: function(rows(span))

        return replace(self, open=start, prototype=self.prototype if prototype is None else prototype, direct=False)

    def cast(self, prototype: Array) -> "Panels":
        return (
            self
            if prototype.dtype == self.prototype.dtype
            else self.mapped(partial(like, prototype=prototype), prototype)
        )

    def whole(self) -> Array:
        if self.direct or len(self.spans) < 2:
            return self.open()(slice(0, self.shape[0]))
        matrix = self._zeros(self.shape[1], self.prototype)
        for span, panel in zip(self.spans, self, strict=True):
            matrix[span] = panel
        return matrix

    def kept(self) -> "Panels":
        """In memory for several passes, unless it is too large."""
        return self.of(self.whole(), turned=self.turned) if self.shape[0] * self.shape[1] <= KEPT_SIZE else self

    def energy(self) -> float:
        return sum(energy(self.restored(panel)) for panel in self)

    def inner(self, other: "Panels | None" = None) -> Array:
        """selfᵀ · other in this matrix's dtype; without `other`, the Gram matrix selfᵀ · self."""
        second, rows = (self, None) if other is None else (other, other.cast(self.prototype).open())
        tiles = list(product(_tiles(self.shape[1], self.prototype), _tiles(second.shape[1], self.prototype)))
        spans, own = max(self.spans, second.spans, key=len), self.open()
        if len(tiles) == len(spans) == 1:
            panel = own(spans[0])
            return panel.T @ (rows(spans[0]) if rows else panel)
        tiles = [(row, column) for row, column in tiles if rows or row.start <= column.start]
        xp = namespace(self.prototype)
        total = xp.zeros((self.shape[1], second.shape[1]), dtype=self.prototype.dtype, device=self.prototype.device)

        def add(left: Array, right: Array, tile: tuple[slice, slice]) -> None:
            total[tile] += left[:, tile[0]].T @ right[:, tile[1]]

        for span in spans:
            panel = own(span)
            share(partial(add, panel, rows(span) if rows else panel), tiles)
        for row, column in tiles:
            if not rows and row != column:
                total[column, row] = total[row, column].T
        return total

    def times(self, matrix: Array, *, prototype: Array | None = None, onto: Array | None = None) -> Array:
        """self · matrix, computed in the dtype of `matrix` and held in that of `prototype`; or added onto an array."""
        prototype, tiles = matrix if prototype is None else prototype, _tiles(matrix.shape[1], matrix)

        def part(panel: Array, tile: slice) -> Array:
            # Either way round, the result is contiguous in the layer's own orientation.
            return (matrix[:, tile].T @ panel.T).T if self.turned else panel @ matrix[:, tile]

        if onto is None and len(tiles) == len(self.spans) == 1:
            return like(part(like(self.whole(), matrix), tiles[0]), prototype)
        total = self._zeros(matrix.shape[1], prototype) if onto is None else onto

        def add(span: slice, panel: Array, tile: slice) -> None:
            total[span, tile] += like(part(panel, tile), total)

        for span, panel in zip(self.spans, self.cast(matrix), strict=True):
            share(partial(add, span, panel), tiles)
        return total

    def _zeros(self, columns: int, prototype: Array) -> Array:
        shape = (columns, self.shape[0]) if self.turned else (self.shape[0], columns)
        return self.restored(namespace(prototype).zeros(shape, dtype=prototype.dtype, device=prototype.device))


def multiply(left: Array, right: Array) -> Array:
    """left · right, shared among idle workers if it is large."""
    return left @ right if right.shape[1] <= TILE else Panels.of(left).times(right)


def gram(matrix: Array) -> Array:
    """matrixᵀ · matrix, likewise."""
    return Panels.of(matrix).inner()
