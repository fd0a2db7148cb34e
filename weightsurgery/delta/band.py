"""SVFT's updates: a band of coefficients in the singular basis of the source's matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from weightsurgery.delta.dense import Dense
from weightsurgery.delta.layer import Layer
from weightsurgery.delta.update import Moved, Update
from weightsurgery.errors import SurgeryError
from weightsurgery.linalg import bands
from weightsurgery.linalg.arrays import Array, energy, like, namespace, to_numpy
from weightsurgery.linalg.panels import Panels, multiply
from weightsurgery.linalg.procrustes import RotatedBasis
from weightsurgery.linalg.svd import Basis
from weightsurgery.tensors.compare import exact_digest
from weightsurgery.tensors.matrices import as_tensor
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Shape, Tensor, is_matrix
from weightsurgery.tensors.views import ComputedWhole

PROBES = 4
ProbeVectors = Callable[[int, int], tuple[Values, Values]]


@lru_cache(maxsize=16)
def probe_vectors(rows: int, columns: int) -> tuple[Values, Values]:
    """Fixed vectors y and x with entries of unit variance: chirps, which need no random generator; (4, m), (4, n)."""
    rates = np.sqrt(np.array([2.0, 3, 5, 7, 11, 13, 17, 19]))[:, None] % 1

    def chirps(rate: Values, length: int) -> Values:
        return np.sqrt(2) * np.cos(2 * np.pi * (rate * np.arange(1, length + 1) ** 2 % 1))  # type: ignore[no-any-return]

    return chirps(rates[:PROBES], rows), chirps(rates[PROBES:], columns)


@dataclass(frozen=True)
class Probe:
    """yᵀ τ x for a few pairs of vectors, as measured when a band was made. It shows whether a basis is the band's."""

    values: Values
    vectors: ProbeVectors = probe_vectors
    tolerance: float = 1e-4


class Band(Update, ComputedWhole):
    """τ = U C Vᵀ, with C a band and U, V the gauge-fixed singular vectors of the source's matrix.

    `digest` identifies that matrix. The shape is () if the file does not give it.
    """

    kind = "band"
    streams = False

    def __init__(
        self, label: str, shape: Shape, entries: Values, off_diag: int, probe: Probe, digest: str | None = None
    ) -> None:
        super().__init__(label, "F32", shape)
        self.entries, self.off_diag, self.probe, self.digest = entries, off_diag, probe, digest
        self._source: Tensor | None = None

    @classmethod
    def of(cls, source: Tensor, basis: Basis, entries: Array, off_diag: int) -> "Band":
        """The band with these entries in the basis of `source`."""
        stored = to_numpy(entries).astype(np.float32)
        probe = _measure(basis, bands.to_matrix(like(stored, basis.short), len(basis.s), off_diag), probe_vectors)
        return cls(source.label, source.shape, stored, off_diag, Probe(probe), exact_digest(source))

    def on(self, source: Tensor) -> Update:
        shape = self.shape or (source.shape if is_matrix(source.shape) else ())
        band = Band(self.label, shape, self.entries, self.off_diag, self.probe, self.digest)
        band._source = source
        return band

    def was_made_for(self, source: Tensor) -> bool:
        return self.digest is None or self.digest == exact_digest(source)

    def same_as(self, other: Update) -> bool:
        return isinstance(other, Band) and np.array_equal(self.entries, other.entries)

    @property
    def stored_size(self) -> int:
        return self.entries.size

    def energy(self) -> float:
        return energy(self.entries)

    def scaled(self, factor: float) -> Update:
        probe = replace(self.probe, values=self.probe.values * factor)
        band = Band(self.label, self.shape, self.entries * factor, self.off_diag, probe, self.digest)
        return band.on(self._source) if self._source else band

    def compute(self) -> Values:
        assert self._source is not None, "a band has values only once it is bound to its source"
        return self.decoded(Layer(self._source, self._source)).update.shared()

    def coefficients(self, layer: Layer) -> Array:
        basis = layer.source_basis
        if self.entries.size != bands.band_size(len(basis.s), self.off_diag):
            raise SurgeryError(wrong_source(self.label, layer.source))
        core = bands.to_matrix(like(self.entries, basis.short), len(basis.s), self.off_diag)
        error = _measure(basis, core, self.probe.vectors) - self.probe.values
        if np.mean(error**2) <= self.probe.tolerance**2 * self.energy():
            return core
        if self.digest is None:
            raise SurgeryError(wrong_source(self.label, layer.source))
        raise SurgeryError(f"{self.label} does not decode to the update that it was made from. The file is corrupt.")

    def with_coefficients(self, layer: Layer, core: Array) -> Update | None:
        return self._in_basis(layer.target, layer.target_basis, bands.from_matrix(core, self.off_diag))

    def _in_basis(self, matrix: Tensor, basis: Basis, entries: Array) -> Update | None:
        return Band.of(matrix, basis, entries, self.off_diag) if basis.reproducible else None

    def decoded(self, layer: Layer) -> Moved:
        basis, core = layer.source_basis, self.coefficients(layer)
        turn = basis.long.restored
        values = turn(basis.long.times(bands.times(turn(core), self.off_diag, basis.short.T)))
        return Moved(
            Dense(as_tensor(values, self)),
            compact=lambda: self._in_basis(layer.target, basis, self.entries) if layer.identical else None,
        )

    def teleported(self, layer: Layer, *, project: bool) -> Moved:
        """Q_T · rotation · C · Vᵀ, in one product with the target."""
        basis = layer.source_basis
        turn = basis.long.restored
        core, rotated = turn(self.coefficients(layer)), layer.rotated_basis(project=project)
        if rotated is None:
            return self.decoded(layer).update.teleported(layer, project=project)
        core = like(core, rotated.rotation)
        departure = _departure(rotated, basis, core, self.off_diag)
        coordinates = multiply(rotated.rotation, bands.times(core, self.off_diag, like(basis.short, core).T))
        moved = turn(rotated.target.combined(coordinates, layer.prototype))
        # A rotation keeps the norm; a projection splits it, at right angles, into what stays and what departs.
        return Moved(Dense(as_tensor(moved, self)), departure if project else 0.0, departure)


def wrong_source(label: str, source: Tensor) -> str:
    return (
        f"{label} was made for another source than {source.label}. "
        "Name the model that it was trained on as the source, and the one to move it to as --tgt."
    )


def _measure(basis: Basis, core: Array, vectors: ProbeVectors) -> Values:
    u, v = basis.sides
    y, x = (Panels.of(like(side.T, core)) for side in vectors(u.shape[0], v.shape[0]))
    return to_numpy(((y.inner(u) @ core) * x.inner(v)).sum(1)).astype(np.float64)


def _departure(rotated: RotatedBasis, basis: Basis, core: Array, off_diag: int) -> float:
    """‖(Q_T · rotation − U) C‖², as its part inside the target's column space and the part of U C outside."""
    inside = bands.times(core.T, off_diag, rotated.cross.T)
    carried = inside if rotated.rotation is rotated.cross else bands.times(core.T, off_diag, rotated.rotation.T)
    total = energy(bands.from_matrix(core, off_diag))
    departure = energy(carried - inside) + total - energy(inside)
    if departure >= 1e-3 * total:
        return departure
    # That subtraction has lost its digits. Some of C's columns, the largest, show the share instead.
    chosen = namespace(core).argsort(-(core * core).sum(0))[:64]
    shift = basis.long.times(-core[:, chosen], onto=rotated.target.combined(carried[chosen].T, core))
    return total * energy(shift) / energy(core[:, chosen])
