"""The kinds of update to one tensor. All but `Band` are tensors, which stream block by block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from weightsurgery.checkpoint import precision
from weightsurgery.checkpoint.blueprint import Layout
from weightsurgery.checkpoint.compare import exact_digest, same_values
from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.tensor import MemoryTensor, Shape, Tensor
from weightsurgery.checkpoint.views import Scaled, View
from weightsurgery.errors import SurgeryError
from weightsurgery.linalg import bands
from weightsurgery.linalg.arrays import Array, energy, like, to_numpy
from weightsurgery.linalg.panels import Panels
from weightsurgery.linalg.svd import Basis

PROBES = 4


class Dense(View):
    """A stored update, with the tuned values at the few places where source + update rounds to something else."""

    def __init__(self, delta: Tensor, places: Tensor, exact: Tensor) -> None:
        super().__init__(delta)
        self.places, self.exact = places, exact

    def values(self, start: int, stop: int) -> Values:
        return self.read(0, start, stop)

    def _count_below(self, place: int) -> int:
        low, high = 0, self.places.size
        while high - low > 4096:  # A search on disk keeps memory constant.
            middle = (low + high) // 2
            low, high = (middle, high) if self.places.raw(middle, middle + 1)[0] < place else (low, middle)
        return low + int(np.searchsorted(self.places.raw(low, high), place))

    def restore(self, result: Values, start: int, stop: int) -> None:
        low = self._count_below(start)
        high = max(low, self._count_below(stop))
        places = self.places.raw(low, high) - start
        if places.size and not 0 <= places.min() <= places.max() < result.size:
            raise SurgeryError(f"{self.label} is corrupt: its exact values are out of order. Extract it again.")
        result[places] = self.exact.values(low, high)


@dataclass(frozen=True)
class AdapterLayer:
    """How PEFT knows a layer, so that an adapter that came in can go out again."""

    module: str
    layout: Layout


class LowRank(Tensor):
    """left · right, reshaped to `shape`; (m, r), (r, n). The factors stay where they are until they are needed."""

    def __init__(
        self, label: str, shape: Shape, left: Tensor, right: Tensor, layer: AdapterLayer | None = None
    ) -> None:
        super().__init__(label, precision.working(left.dtype, right.dtype), shape)
        self.left, self.right, self.layer = left, right, layer
        self.rank = right.shape[0]

    @classmethod
    def of(cls, model: "Tensor | Band", left: Array, right: Array) -> "LowRank":
        """An update from computed factors, with the label, shape and adapter layer of `model`."""
        factors = (MemoryTensor(model.label, to_numpy(factor)) for factor in (left, right))
        return cls(model.label, model.shape, next(factors), next(factors), getattr(model, "layer", None))

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return LowRank, (self.label, self.shape, self.left, self.right, self.layer)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.left, self.right

    @classmethod
    def stacked(cls, terms: Sequence["LowRank"]) -> "LowRank":
        """The sum of several, whose ranks add up."""
        left, right = (
            np.hstack([term.left.matrix() for term in terms]),
            np.vstack([term.right.matrix() for term in terms]),
        )
        return cls.of(terms[0], left, right)

    @property
    def is_compact(self) -> bool:
        return self.left.size + self.right.size < self.size

    def values(self, start: int, stop: int) -> Values:
        width = self.right.size // self.rank
        first, last = start // width, -(-stop // width)
        left, right = self.left.values(first * self.rank, last * self.rank), self.right.shared()
        rows = left.reshape(-1, self.rank) @ right.reshape(self.rank, width)
        return rows.reshape(-1)[start - first * width : stop - first * width]


ProbeVectors = Callable[[int, int], tuple[Values, Values]]


@lru_cache(maxsize=16)
def probe_vectors(rows: int, columns: int) -> tuple[Values, Values]:
    """Fixed vectors y and x with entries of unit variance: chirps, which need no random generator; (4, m), (4, n)."""
    rates = np.sqrt(np.array([2.0, 3, 5, 7, 11, 13, 17, 19]))[:, None] % 1

    def chirps(rate: Values, length: int) -> Values:
        return np.sqrt(2) * np.cos(2 * np.pi * (rate * np.arange(1, length + 1) ** 2 % 1))  # type: ignore[no-any-return]

    return chirps(rates[:PROBES], rows), chirps(rates[PROBES:], columns)


@dataclass(frozen=True)
class Band:
    """τ = U C Vᵀ, with C a band and U, V the gauge-fixed singular vectors of the source's matrix."""

    label: str
    shape: Shape
    entries: Values
    off_diag: int
    probe: Values
    """yᵀ τ x for each pair of `vectors`, as measured when the band was made."""
    digest: str | None = None
    """Of the source's matrix."""
    vectors: ProbeVectors = probe_vectors
    tolerance: float = 1e-4

    @classmethod
    def of(cls, source: Tensor, basis: Basis, entries: Array, off_diag: int) -> "Band":
        """The band with these entries in the basis of `source`."""
        stored = to_numpy(entries).astype(np.float32)
        probe = _probe(basis, bands.to_matrix(like(stored, basis.short), len(basis.s), off_diag), probe_vectors)
        return cls(source.label, source.shape, stored, off_diag, probe, exact_digest(source))

    def core(self, basis: Basis, source: Tensor) -> Array:
        """C as a (k, k) matrix, once the probe shows that `basis` is the one that the band was made in."""
        if self.entries.size != bands.band_size(len(basis.s), self.off_diag):
            raise self.other_source(source)
        core = bands.to_matrix(like(self.entries, basis.short), len(basis.s), self.off_diag)
        error = _probe(basis, core, self.vectors) - self.probe
        if not np.mean(error**2) <= self.tolerance**2 * energy(self.entries):
            if self.digest is None:
                raise self.other_source(source)
            raise SurgeryError(
                f"{self.label} does not decode to the update that it was made from. The file is corrupt."
            )
        return core

    def other_source(self, source: Tensor) -> SurgeryError:
        return SurgeryError(wrong_source(self.label, source))


def wrong_source(label: str, source: Tensor) -> str:
    return (
        f"{label} was made for another source than {source.label}. "
        "Name the model that it was trained on as the source, and the one to move it to as --tgt."
    )


def _probe(basis: Basis, core: Array, vectors: ProbeVectors) -> Values:
    u, v = basis.sides
    y, x = (Panels.of(like(side.T, core)) for side in vectors(u.shape[0], v.shape[0]))
    return to_numpy(((y.inner(u) @ core) * x.inner(v)).sum(1)).astype(np.float64)


Update = Tensor | Band


def scaled(update: Update, factor: float) -> Update:
    """factor · update, of the same kind."""
    if factor == 1:
        return update
    if isinstance(update, Band):
        return replace(update, entries=update.entries * factor, probe=update.probe * factor)
    if isinstance(update, LowRank):
        return LowRank(update.label, update.shape, Scaled(update.left, factor), update.right, update.layer)
    return Scaled(update, factor)


def kind_of(update: Update) -> str:
    return "band" if isinstance(update, Band) else "lowrank" if isinstance(update, LowRank) else "dense"


def same_update(first: Update | None, second: Update | None) -> bool:
    if isinstance(first, Band) and isinstance(second, Band):
        return np.array_equal(first.entries, second.entries)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return same_values(first, second)
    return first is second
