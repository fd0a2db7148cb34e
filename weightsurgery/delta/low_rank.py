"""Updates that are the product of two thin factors, as a LoRA's are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsurgery.delta.layer import Layer
from weightsurgery.delta.update import Moved, Update
from weightsurgery.linalg.arrays import Array, product_energy, to_numpy
from weightsurgery.linalg.panels import Panels
from weightsurgery.model.families.transformers import LayerKind
from weightsurgery.tensors import precision
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import MemoryTensor, Shape, Shaped, Tensor, matrix_shape
from weightsurgery.tensors.views import Scaled, by_rows


@dataclass(frozen=True)
class AdapterLayer:
    """How PEFT knows a layer, so that an adapter that came in can go out again."""

    module: str
    layout: LayerKind


class LowRank(Update):
    """left · right, reshaped to `shape`; (m, r), (r, n). The factors stay where they are until they are needed."""

    kind = "lowrank"

    def __init__(
        self, label: str, shape: Shape, left: Tensor, right: Tensor, layer: AdapterLayer | None = None
    ) -> None:
        super().__init__(label, precision.working(left.dtype, right.dtype), shape)
        self.left, self.right, self.layer = left, right, layer
        self.rank = right.shape[0]

    @classmethod
    def of(cls, like: Shaped, left: Array, right: Array, layer: AdapterLayer | None = None) -> "LowRank":
        """From computed factors, with the label and shape of `like`."""
        first, second = (MemoryTensor(like.label, to_numpy(factor)) for factor in (left, right))
        return cls(like.label, like.shape, first, second, layer)

    @classmethod
    def zero(cls, like: Shaped) -> "LowRank":
        rows, columns = matrix_shape(like.shape)
        return cls.of(like, np.zeros((rows, 1), np.float32), np.zeros((1, columns), np.float32))

    @classmethod
    def sum(cls, terms: Sequence["LowRank"]) -> "LowRank":
        """Exactly: their ranks add up."""
        left = np.hstack([term.left.matrix() for term in terms])
        return cls.of(terms[0], left, np.vstack([term.right.matrix() for term in terms]), terms[0].layer)

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return LowRank, (self.label, self.shape, self.left, self.right, self.layer)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.left, self.right

    @property
    def factors(self) -> "LowRank":
        return self

    @property
    def stored_size(self) -> int:
        return self.left.size + self.right.size

    def _rows(self, first: int, last: int) -> Values:
        left = self.left.values(first * self.rank, last * self.rank)
        return left.reshape(-1, self.rank) @ self.right.shared().reshape(self.right.shape)

    def values(self, start: int, stop: int) -> Values:
        return by_rows(self._rows, self.right.shape[1], start, stop)

    def energy(self) -> float:
        return product_energy(*(part.shared().reshape(part.shape) for part in self.parts))

    def scaled(self, factor: float) -> "LowRank":
        if factor == 1:
            return self
        return LowRank(self.label, self.shape, Scaled(self.left, factor), self.right, self.layer)

    def without_layer(self) -> "LowRank":
        return LowRank(self.label, self.shape, self.left, self.right)

    def transposed(self, layer: AdapterLayer | None = None) -> "LowRank":
        """Of a matrix."""
        return LowRank(self.label, self.shape[::-1], TransposedFactor(self.right), TransposedFactor(self.left), layer)

    def teleported(self, layer: Layer, *, project: bool) -> Moved:
        """Only the factor on the long side turns, since the short side's bases are complete."""
        alignment = layer.alignment(project=project)
        left, right = layer.put(self.left.matrix()), layer.put(self.right.matrix())
        is_wide = alignment.source.tall.turned
        long, short = (right.T, left.T) if is_wide else (left, right)
        change = alignment.correction(Panels.of(long))
        left, right = (left, (long + change).T) if is_wide else (long + change, right)
        shrinkage = product_energy(long, short) - product_energy(left, right)
        return Moved(LowRank.of(self, left, right, self.layer), shrinkage, product_energy(change, short))


class TransposedFactor(Tensor):
    """A factor is small and is read often, so its transpose is kept once it has been computed."""

    def __init__(self, factor: Tensor) -> None:
        super().__init__(factor.label, precision.working(factor.dtype), factor.shape[::-1])
        self._factor = factor
        self._flat: Values | None = None

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (self._factor,)

    def shared(self) -> Values:
        if self._flat is None:
            self._flat = self._factor.matrix().T.flatten()
        return self._flat

    def values(self, start: int, stop: int) -> Values:
        return self.shared()[start:stop].copy()
