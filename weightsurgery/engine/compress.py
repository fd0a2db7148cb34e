"""Low-rank and banded forms of an update, with an account of what they drop."""

from functools import partial

from weightsurgery.delta.band import Band
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.delta.update import Update
from weightsurgery.engine.cost import Cost, factoring, sketching
from weightsurgery.engine.stream import Tally
from weightsurgery.engine.work import Outcome, PlannedUpdate, Workspace
from weightsurgery.linalg import bands
from weightsurgery.linalg.arrays import like, product_energy
from weightsurgery.linalg.lowrank import Budget, factorize, is_sketched, refactorize
from weightsurgery.tensors.matrices import upright
from weightsurgery.tensors.tensor import Shaped, Tensor, matrix_shape

_DEFAULT_ENERGY = 0.9999
_DEFAULT_RANKS = (16, 128)


def as_low_rank(update: PlannedUpdate, matrix: Shaped, asked: Budget) -> PlannedUpdate:
    """The update of this matrix as two factors. `asked` is empty unless the user chose a rank or an energy."""
    if update.ready and update.ready.factors:
        cost = Cost()
    elif asked.rank and is_sketched(asked, min(matrix_shape(matrix.shape))):
        cost = sketching(matrix, asked.rank)
    else:
        cost = factoring(matrix)
    return PlannedUpdate.after([update], partial(_factor, asked), cost)


def _budget(matrix: Shaped, asked: Budget) -> Budget:
    """By default: all but rounding noise, at a rank that is still smaller than the matrix."""
    if asked.rank or asked.energy:
        return asked
    rows, columns = matrix_shape(matrix.shape)
    break_even = rows * columns // (rows + columns)
    return Budget(min(max(break_even, _DEFAULT_RANKS[0]), _DEFAULT_RANKS[1]), _DEFAULT_ENERGY)


def _factor(asked: Budget, updates: list[Update], workspace: Workspace) -> Outcome:
    (update,) = updates
    factors = update.factors
    if factors:
        left, right = (workspace.put(factor.matrix()) for factor in factors.parts)
        total = product_energy(left, right)
        if asked.energy or (asked.rank and asked.rank < factors.rank):
            left, right = refactorize(left, like(right, left), asked)
    else:
        matrix = upright(update, workspace.put).kept()
        total = matrix.energy()
        left, right = factorize(matrix, _budget(update, asked))
    dropped = max(0.0, total - product_energy(left, right))
    return Outcome(
        LowRank.of(update, left, right, factors.layer if factors else None), Tally(compressed=total, dropped=dropped)
    )


def as_band(update: PlannedUpdate, source: Tensor, off_diag: int) -> PlannedUpdate:
    """The band of Uᵀ τ V; or all of τ, where the source does not determine U and V."""
    return PlannedUpdate.after([update], partial(_band, source, off_diag), factoring(source))


def _band(source: Tensor, off_diag: int, updates: list[Update], workspace: Workspace) -> Outcome:
    (update,) = updates
    basis, matrix = workspace.layer(source, source).source_basis, upright(update, workspace.put)
    total = matrix.energy()
    if not basis.reproducible:
        return Outcome(update, Tally(compressed=total, unrotated=1))
    band = Band.of(source, basis, bands.from_matrix(basis.coefficients(matrix), off_diag), off_diag)
    return Outcome(update, Tally(compressed=total, dropped=max(0.0, total - band.energy())), lambda: band)
