"""One layer of the source and of the target, with the factorizations that every update of it shares."""

from collections.abc import Callable
from typing import Any, TypeVar

from weightsurgery.linalg import procrustes
from weightsurgery.linalg.arrays import Array, Put, stay
from weightsurgery.linalg.panels import Panels
from weightsurgery.linalg.svd import Basis, agreement, gauge_fixed_svd
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.matrices import upright
from weightsurgery.tensors.tensor import Tensor

Cached = TypeVar("Cached")


class Layer:
    """A source and a target matrix. `put` moves values to the device that computes."""

    def __init__(self, source: Tensor, target: Tensor, put: Put = stay) -> None:
        self.source, self.target, self.put = source, target, put
        self._cache: dict[str, Any] = {}

    def _once(self, name: str, make: Callable[[], Cached]) -> Cached:
        # functools.cached_property takes one lock for all instances before Python 3.12.
        if name not in self._cache:
            self._cache[name] = make()
        return self._cache[name]  # type: ignore[no-any-return]

    def tall(self, tensor: Tensor) -> Panels:
        """A tensor of this layer's shape on its device, transposed if it is wide."""
        return upright(tensor, self.put)

    @property
    def prototype(self) -> Array:
        """An empty array in the dtype of arithmetic on this layer."""
        return self._once("prototype", lambda: self.put(self.target.values(0, 0)))

    @property
    def identical(self) -> bool:
        source, target = self.source, self.target
        return self._once("identical", lambda: source.dtype == target.dtype and same_values(source, target))

    @property
    def source_basis(self) -> Basis:
        return self._once("source", lambda: gauge_fixed_svd(self.tall(self.source), prototype=self.prototype))

    @property
    def target_basis(self) -> Basis:
        return self._once("target", lambda: gauge_fixed_svd(self.tall(self.target), prototype=self.prototype))

    @property
    def exact_basis(self) -> Basis:
        """The source's, held in float64."""
        return self._once("exact", lambda: gauge_fixed_svd(self.tall(self.source)))

    @property
    def signs(self) -> Array:
        """For each of the target's singular pairs, the sign that makes it agree with the source's."""
        return self._once("signs", lambda: agreement(self.target_basis, self.source_basis))

    def alignment(self, *, project: bool) -> procrustes.Alignment:
        """Of the two column spaces, found without an SVD."""
        return self._once(
            f"alignment {project}",
            lambda: procrustes.align(self.tall(self.source), self.tall(self.target), project=project),
        )

    def rotated_basis(self, *, project: bool) -> procrustes.RotatedBasis | None:
        """The source's singular basis teleported; None where only `alignment` is accurate."""
        return self._once(
            f"rotated {project}",
            lambda: procrustes.rotate_basis(self.source_basis.long, self.tall(self.target), project=project),
        )
