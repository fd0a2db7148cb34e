"""The mathematics of moving one layer's update from its source matrix to its target matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from weightsurgery.checkpoint.compare import same_values
from weightsurgery.checkpoint.tensor import Tensor, is_matrix, matrix_shape, spans
from weightsurgery.linalg import bands, procrustes
from weightsurgery.linalg.arrays import Array, Put, energy, like, namespace, product_energy, stay, to_numpy
from weightsurgery.linalg.panels import Panels, multiply
from weightsurgery.linalg.svd import Basis, agreement, gauge_fixed_svd
from weightsurgery.residual.matrices import as_tensor, upright
from weightsurgery.residual.updates import Band, LowRank, Update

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

    def __init__(self, source: Tensor, target: Tensor, put: Put = stay) -> None:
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
        return self._once("source basis", lambda: gauge_fixed_svd(self._tall(self.source), model=self._working))

    @property
    def target_basis(self) -> Basis:
        return self._once("target basis", lambda: gauge_fixed_svd(self._tall(self.target), model=self._working))

    def _tall(self, tensor: Tensor) -> Panels:
        return upright(tensor, self.put)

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

    @property
    def _working(self) -> Array:
        """An empty array in the dtype of arithmetic on this layer."""
        return self._once("dtype", lambda: self.put(self.target.values(0, 0)))

    def _add(self, update: Update) -> Moved:
        if not isinstance(update, Band):
            return Moved(update)
        basis = self.source_basis
        long, core = basis.long, update.core(basis, self.source)
        decoded = as_tensor(
            long.restored(long.times(bands.times(long.restored(core), update.off_diag, basis.short.T))), update
        )
        return Moved(decoded, band=lambda: self._as_band(basis, update.entries, update) if self.identical else None)

    def _as_band(self, basis: Basis, entries: Array, model: Band) -> Band | None:
        return Band.of(self.target, basis, entries, model.off_diag) if basis.reproducible else None

    def _teleport(self, update: Update, *, project: bool) -> Moved:
        """Algorithm 1 (or eq. 9), which only ever turns the long side: the short side's bases are complete."""
        if isinstance(update, Band):
            return self._teleport_band(update, project) or self._teleport(self._add(update).update, project=project)
        alignment = self._once(
            f"alignment {project}",
            lambda: procrustes.align(self._tall(self.source), self._tall(self.target), project=project),
        )
        turn = alignment.source.tall.restored
        if not isinstance(update, LowRank):
            return _changed(update, turn(alignment.correction(self._tall(update))))
        left, right = self.put(update.left.matrix()), self.put(update.right.matrix())
        wide = alignment.source.tall.turned
        long, short = (right.T, left.T) if wide else (left, right)
        change = alignment.correction(Panels.of(long))
        left, right = (left, (long + change).T) if wide else (long + change, right)
        shrinkage = product_energy(long, short) - product_energy(left, right)
        return Moved(LowRank.of(update, left, right), shrinkage, product_energy(change, short))

    def _teleport_band(self, band: Band, project: bool) -> Moved | None:
        """Q_T · rotation · C · Vᵀ, in one product with the target. None if the layer needs the general route."""
        basis = self.source_basis
        turn = basis.long.restored
        core = turn(band.core(basis, self.source))
        carriage = self._once(
            f"carriage {project}", lambda: procrustes.carry(basis.long, self._tall(self.target), project=project)
        )
        if carriage is None:
            return None
        rotation, core = carriage.rotation, like(core, carriage.rotation)
        departure = _departure(carriage, basis, core, band.off_diag)
        coordinates = multiply(rotation, bands.times(core, band.off_diag, like(basis.short, core).T))
        moved = turn(carriage.target.combined(coordinates, self._working))
        # A rotation keeps the norm; a projection splits it, at right angles, into what stays and what departs.
        return Moved(as_tensor(moved, band), departure if project else 0.0, departure)

    def _reuse(self, update: Update) -> Moved:
        """Eq. 12: the same coefficients on the target's singular vectors, each pair signed like the source's."""
        source, target = self.source_basis, self.target_basis
        plain = self._add(update).update
        if not (source.distinct and target.distinct):
            return Moved(plain, unrotated=True)
        signs = self._once("signs", lambda: agreement(target, source))
        core = update.core(source, self.source) if isinstance(update, Band) else source.coefficients(self._tall(plain))
        flipped = signs[:, None] * core * signs
        # Adding the difference carries whatever lies outside the source's spaces unchanged.
        moved = _changed(plain, source.expanded(-core, target.expanded(flipped)))
        if not isinstance(update, Band):
            return moved
        entries = bands.from_matrix(flipped, update.off_diag)
        return replace(moved, band=lambda: self._as_band(target, entries, update))


def _changed(update: Tensor, change: Array) -> Moved:
    """update + change, in the memory of `change`."""
    values, shrinkage, departure = to_numpy(change).reshape(-1), 0.0, 0.0
    for start, stop in spans(0, update.size):
        block, plain = values[start:stop], update.values(start, stop)
        departure += energy(block)
        block += plain
        shrinkage += energy(plain) - energy(block)
    return Moved(as_tensor(values, update), shrinkage, departure)


def _departure(carriage: procrustes.Carriage, basis: Basis, core: Array, off_diag: int) -> float:
    """‖(Q_T · rotation − U) C‖², as its part inside the target's column space and the part of U C outside."""
    inside = bands.times(core.T, off_diag, carriage.cross.T)
    carried = inside if carriage.rotation is carriage.cross else bands.times(core.T, off_diag, carriage.rotation.T)
    total = energy(bands.from_matrix(core, off_diag))
    departure = energy(carried - inside) + total - energy(inside)
    if departure >= 1e-3 * total:
        return departure
    # That subtraction has lost its digits. Some of C's columns, the largest, show the share instead.
    chosen = namespace(core).argsort(-(core * core).sum(0))[:64]
    shift = basis.long.times(-core[:, chosen], onto=carriage.target.combined(carried[chosen].T, core))
    return total * energy(shift) / energy(core[:, chosen])
