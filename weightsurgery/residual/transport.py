"""The mathematics of moving one layer's update from its source matrix to its target matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from weightsurgery.checkpoint.compare import same_values
from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.tensor import MemoryTensor, Tensor, is_matrix
from weightsurgery.checkpoint.views import View
from weightsurgery.linalg import bands, procrustes
from weightsurgery.linalg.arrays import Array, energy, like, product_energy, to_numpy
from weightsurgery.linalg.svd import Basis, agreement, gauge_fixed_svd
from weightsurgery.residual.updates import Band, LowRank, Update, matrix_shape

Method = Literal["addition", "procrustes", "project", "spectral"]
Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Moved:
    update: Tensor
    shrinkage: float = 0.0
    """‖τ‖² − ‖update‖², for τ as it came."""
    departure: float = 0.0
    """‖update − τ‖²."""
    band: Callable[[], Band | None] | None = None
    """Makes the same update as a band of the target, if it is one."""
    unrotated: bool = False
    """The method needed singular vectors that this layer does not determine, so τ was left as it is."""


class Layer:
    """A source and a target matrix. What is worked out about them is kept, and shared by every update moved."""

    def __init__(self, source: Tensor, target: Tensor, put: Callable[[Values], Array] = lambda values: values) -> None:
        self.source, self.target, self.put = source, target, put
        self._kept: dict[str, Any] = {}

    def _once(self, name: str, make: Callable[[], Kept]) -> Kept:
        # functools.cached_property takes one lock for all instances before Python 3.12.
        if name not in self._kept:
            self._kept[name] = make()
        return self._kept[name]  # type: ignore[no-any-return]

    @property
    def identical(self) -> bool:
        return self._once(
            "identical", lambda: self.source.dtype == self.target.dtype and same_values(self.source, self.target)
        )

    @property
    def source_basis(self) -> Basis:
        return self._once("source basis", lambda: gauge_fixed_svd(self.put(self.source.matrix())))

    @property
    def target_basis(self) -> Basis:
        return self._once("target basis", lambda: gauge_fixed_svd(self.put(self.target.matrix())))

    @property
    def _wide(self) -> bool:
        rows, columns = matrix_shape(self.source.shape)
        return rows < columns

    def _tall(self, tensor: Tensor) -> Array:
        matrix = self.put(tensor.matrix())
        return matrix.T if self._wide else matrix

    def is_addition(self, method: Method) -> bool:
        """Whether the method leaves every update as it is. On a square layer, teleporting does: U_T Uᵀ_T = I."""
        if method == "addition" or not is_matrix(self.source.shape):
            return True
        rows, columns = matrix_shape(self.source.shape)
        return (method != "spectral" and rows == columns) or self.identical

    def move(self, update: Update, method: Method) -> Moved:
        if self.is_addition(method):
            return self._add(update)
        return self._reuse(update) if method == "spectral" else self._teleport(update, project=method == "project")

    def _factors(self, band: Band, left: Array, core: Array, right: Array) -> LowRank:
        """left · core · right in the working dtype, with the core folded into the smaller side."""
        left, core, right = (like(factor, self._working) for factor in (left, core, right))
        return LowRank.of(band, left @ core, right) if self._wide else LowRank.of(band, left, core @ right)

    @property
    def _working(self) -> Array:
        """An empty array in the dtype of arithmetic on this layer."""
        return self._once("dtype", lambda: self.put(self.target.values(0, 0)))

    def _add(self, update: Update) -> Moved:
        if not isinstance(update, Band):
            return Moved(update)
        basis = self.source_basis
        decoded = self._factors(update, basis.u, update.core(basis, self.source), basis.vt)
        return Moved(decoded, band=lambda: self._as_band(basis, update.entries, update) if self.identical else None)

    def _as_band(self, basis: Basis, entries: Array, model: Band) -> Band | None:
        return Band.of(self.target, basis, entries, model.off_diag) if basis.reproducible else None

    def _teleport(self, update: Update, *, project: bool) -> Moved:
        """Algorithm 1 (or eq. 9), which only ever turns the long side: the short side's bases are complete."""
        if isinstance(update, Band):
            return self._teleport_band(update, project)
        alignment = self._once(
            f"alignment {project}",
            lambda: procrustes.align(self._tall(self.source), self._tall(self.target), project=project),
        )
        if isinstance(update, LowRank):
            left, right = self.put(update.left.matrix()), self.put(update.right.matrix())
            long, short = (right.T, left.T) if self._wide else (left, right)
            change = alignment.correction(long)
            left, right = (left, (long + change).T) if self._wide else (long + change, right)
            shrinkage = product_energy(long, short) - product_energy(left, right)
            return Moved(LowRank.of(update, left, right), shrinkage, product_energy(change, short))
        matrix = self.put(update.matrix())
        before, tall = energy(matrix), matrix.T if self._wide else matrix
        change = alignment.correction(tall)
        tall += change
        return Moved(self._dense(update, matrix), before - energy(matrix), energy(change))

    def _teleport_band(self, band: Band, project: bool) -> Moved:
        basis = self.source_basis
        core, long = band.core(basis, self.source), basis.vt.T if self._wide else basis.u

        def carry() -> tuple[Array, Array]:
            carried = procrustes.carry_basis(long, self._tall(self.target), project=project)
            shift = carried - like(long, carried)
            return carried, shift.T @ shift

        carried, shift = self._once(f"carried {project}", carry)
        inner = like(core.T if self._wide else core, shift)
        left, right = (basis.u, carried.T) if self._wide else (carried, basis.vt)
        departure = max(0.0, float(((shift @ inner) * inner).sum()))
        # A rotation keeps the norm; a projection splits it, at right angles, into what stays and what departs.
        return Moved(self._factors(band, left, core, right), departure if project else 0.0, departure)

    def _reuse(self, update: Update) -> Moved:
        """Eq. 12: the same coefficients on the target's singular vectors, each pair signed like the source's."""
        source, target = self.source_basis, self.target_basis
        added = self._add(update)
        if not (source.distinct and target.distinct):
            return Moved(added.update, unrotated=True)
        signs = self._once("signs", lambda: agreement(target, source))
        plain = like(added.update.matrix(), source.u)
        core = update.core(source, self.source) if isinstance(update, Band) else source.u.T @ plain @ source.vt.T
        flipped = signs[:, None] * core * signs
        # Adding the difference carries whatever lies outside the source's spaces unchanged.
        change = target.u @ flipped @ target.vt - source.u @ core @ source.vt
        moved = self._dense(update, like(plain + change, self._working))
        sizes = energy(plain) - energy(plain + change), energy(change)
        if not isinstance(update, Band):
            return Moved(moved, *sizes)
        entries = bands.from_matrix(flipped, update.off_diag)
        return Moved(moved, *sizes, lambda: self._as_band(target, entries, update))

    @staticmethod
    def _dense(model: Update, matrix: Array) -> Tensor:
        return MemoryTensor(model.label, to_numpy(matrix).reshape(model.shape))


class VarianceUpdate(View):
    """VarianceUpdate(target, source, update, scale) moves a variance by the fine-tune's ratio, so it stays positive."""

    def __init__(self, target: Tensor, source: Tensor, update: Tensor, scale: float) -> None:
        super().__init__(target, source, update)
        self.dtype, self._scale = "F64", scale

    def values(self, start: int, stop: int) -> Values:
        target, source, update = (self.read(part, start, stop) for part in range(3))
        tuned = source + update
        self.parts[2].restore(tuned, start, stop)
        # A dead channel has no ratio: it is added to, and stops at zero.
        alive = (source > 0) & (tuned > 0)
        ratio = np.divide(tuned, source, out=np.ones_like(source), where=alive)
        return np.where(alive, target * (ratio**self._scale - 1), np.maximum(self._scale * update, -target))

    def restore(self, result: Values, start: int, stop: int) -> None:
        if self._scale == 1:
            self.parts[2].restore(result, start, stop)


def is_variance(name: str) -> bool:
    return name.endswith("running_var")
