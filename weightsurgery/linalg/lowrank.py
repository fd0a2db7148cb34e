"""The best low-rank factors of a matrix."""

from dataclasses import dataclass

import numpy as np

from weightsurgery.linalg.arrays import Array, double, empty, energy, like, namespace
from weightsurgery.linalg.panels import Panels
from weightsurgery.linalg.svd import spectrum_of_gram

_OVERSAMPLING = 16
# Iteration ends once two more blocks gain less than this share of the energy. Even on pure noise, less is then left.
_LEAST_GAIN, _MOST_BLOCKS = 0.005, 16


@dataclass(frozen=True)
class Budget:
    """Keep the fewest directions that hold `energy` of the squared norm (None: all of it), `rank` at the most."""

    rank: int | None = None
    energy: float | None = None


def is_sketched(budget: Budget, k: int) -> bool:
    """Whether so few of k directions are wanted that iteration beats a full decomposition."""
    return budget.rank is not None and budget.energy is None and 8 * (budget.rank + _OVERSAMPLING) <= k


def factorize(tall: Panels, budget: Budget) -> tuple[Array, Array]:
    """(left, right) minimising ‖matrix − left · right‖ within the budget; (m, n) -> (m, r), (r, n)."""
    prototype = empty(tall.prototype)
    # Gram matrices square the entries, which must stay inside float32's range.
    work = tall if tall.shape[1] > 256 and 1e-12 < tall.energy() < 1e16 else tall.cast(double(prototype))
    if budget.rank and is_sketched(budget, tall.shape[1]):
        directions = _leading_directions(work, budget.rank)
    else:
        s, directions = spectrum_of_gram(work.inner())
        directions = directions[:, : _rank(s, budget)]
    short = namespace(prototype).asarray(like(directions, prototype), copy=True)
    long = tall.times(short)
    return (short, long.T) if tall.turned else (long, short.T)


def refactorize(left: Array, right: Array, budget: Budget) -> tuple[Array, Array]:
    """`factorize(left · right)` without forming the product."""
    basis, triangle = namespace(left).linalg.qr(left)
    small, right = factorize(Panels.upright(triangle @ right), budget)
    return basis @ small, right


def _rank(s: Array, budget: Budget) -> int:
    xp = namespace(s)
    rank = s.shape[0]
    if budget.energy is not None:
        held = xp.cumulative_sum(double(s) ** 2)
        rank = 1 + int(xp.sum(held < budget.energy * held[-1]))
    return int(min(rank, s.shape[0], budget.rank or rank))


def _leading_directions(tall: Panels, rank: int) -> Array:
    """The leading right singular vectors, by block Krylov iteration from a fixed start; (m, k) -> (k, rank).

    Plain subspace iteration stalls on the flat spectra of fine-tuning noise. Keeping every block does not.
    """
    xp, k, width = namespace(tall.prototype), tall.shape[1], rank + _OVERSAMPLING
    start = np.random.default_rng(0).standard_normal((k, width), dtype=np.float32)
    basis = xp.linalg.qr(like(start, tall.prototype))[0]
    images, held, most = basis[:, :0], 0.0, min(k // width, _MOST_BLOCKS)
    for count in range(1, most + 1):
        images = xp.concat([images, tall.inner(Panels.of(tall.times(basis[:, -width:])))], axis=1)
        if count % 2 == 0 or count == most:
            s, mix = spectrum_of_gram(basis.T @ images)
            before, held = held, energy(s[:rank])
            if held - before <= _LEAST_GAIN * held or count == most:
                break
        basis = xp.concat([basis, _beyond(basis, images[:, -width:])], axis=1)
    return basis @ mix[:, :rank]


def _beyond(basis: Array, block: Array) -> Array:
    """As many orthonormal columns as the block has, orthogonal to the basis, that span the rest of the block."""
    xp, fresh = namespace(basis), block
    for _ in range(2):
        fresh = xp.linalg.qr(fresh - basis @ (basis.T @ fresh))[0]
    if energy(basis.T @ fresh) < 1e-9:
        return fresh
    # The range has run out, and only Householder's QR of everything then finds new directions.
    return xp.linalg.qr(xp.concat([basis, block], axis=1))[0][:, basis.shape[1] :]
