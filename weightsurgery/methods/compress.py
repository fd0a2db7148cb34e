"""Low-rank and banded forms of an update, with an account of what they drop."""

from dataclasses import replace

from weightsurgery.checkpoint.tensor import Tensor, matrix_shape
from weightsurgery.engine.cost import factoring, sketching
from weightsurgery.engine.stream import Tally
from weightsurgery.linalg import bands
from weightsurgery.linalg.arrays import energy, like, product_energy
from weightsurgery.linalg.lowrank import Budget, factorize, is_sketched, refactorize
from weightsurgery.methods.options import Settings
from weightsurgery.methods.plan import Bench, Deferred, Outcome
from weightsurgery.residual.matrices import upright
from weightsurgery.residual.updates import Band, LowRank

_DEFAULT_ENERGY = 0.9999
_DEFAULT_RANKS = (16, 128)


def _budget(update: Tensor, settings: Settings) -> Budget:
    """By default: all but rounding noise, at a rank that is still smaller than the matrix."""
    if settings.rank or settings.energy:
        return Budget(settings.rank, settings.energy)
    rows, columns = matrix_shape(update.shape)
    return Budget(min(max(rows * columns // (rows + columns), _DEFAULT_RANKS[0]), _DEFAULT_RANKS[1]), _DEFAULT_ENERGY)


def to_be_factored(update: Tensor | Deferred, base: Tensor, settings: Settings) -> Deferred:
    """The update, with what `to_low_rank` will cost added to its own cost."""
    deferred = Deferred.of(update)
    if isinstance(update, LowRank):
        return deferred
    sketched = settings.rank and is_sketched(_budget(base, settings), min(matrix_shape(base.shape)))
    return replace(
        deferred, cost=deferred.cost + (sketching(base, settings.rank or 0) if sketched else factoring(base))
    )


def to_low_rank(update: Tensor, settings: Settings, bench: Bench) -> tuple[LowRank, Tally]:
    if isinstance(update, LowRank) and (update.is_compact or update.layer):
        left, right = bench.put(update.left.matrix()), bench.put(update.right.matrix())
        total = product_energy(left, right)
        if settings.energy or (settings.rank or update.rank) < update.rank:
            left, right = refactorize(left, like(right, left), _budget(update, settings))
    else:
        matrix = upright(update, bench.put).kept()
        total = matrix.energy()
        left, right = factorize(matrix, _budget(update, settings))
    dropped = max(0.0, total - product_energy(left, right))
    return LowRank.of(update, left, right), Tally(compressed=total, dropped=dropped)


def to_band(update: Tensor, source: Tensor, off_diag: int, bench: Bench) -> Outcome:
    """The band of Uᵀ τ V; or all of τ, where the source does not determine U and V."""
    basis = bench.layer(source, source).source_basis
    matrix = upright(update, bench.put)
    total = matrix.energy()
    if not basis.reproducible:
        return Outcome(update, Tally(compressed=total, unrotated=1))
    band = Band.of(source, basis, bands.from_matrix(basis.coefficients(matrix), off_diag), off_diag)
    return Outcome(update, Tally(compressed=total, dropped=max(0.0, total - energy(band.entries))), lambda: band)
