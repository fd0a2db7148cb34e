"""The best low-rank factors of a matrix."""

from dataclasses import dataclass

import numpy as np

from weightsurgery.linalg.arrays import Array, double, like, namespace
from weightsurgery.linalg.svd import gram_spectrum

_OVERSAMPLING = 16


@dataclass(frozen=True)
class Budget:
    """Keep the fewest directions that hold `energy` of the squared norm (None: all of it), `rank` at the most."""

    rank: int | None = None
    energy: float | None = None


def factorize(matrix: Array, budget: Budget) -> tuple[Array, Array]:
    """(left, right) minimising ‖matrix − left · right‖ within the budget; (m, n) -> (m, r), (r, n)."""
    if matrix.shape[0] < matrix.shape[1]:
        left, right = factorize(matrix.T, budget)
        return right.T, left.T
    xp = namespace(matrix)
    # Gram matrices square the entries, which must stay inside float32's range.
    peak = max(float(xp.max(matrix)), -float(xp.min(matrix)))
    work = matrix if 1e-8 < peak < 1e8 else double(matrix)
    if budget.rank is not None and budget.energy is None and 8 * (budget.rank + _OVERSAMPLING) <= matrix.shape[1]:
        directions = _leading_directions(work, budget.rank)
    else:
        s, directions = gram_spectrum(work if matrix.shape[1] > 256 else double(work))
        directions = directions[:, : _rank(s, budget)]
    directions = like(directions, matrix)
    return matrix @ directions, directions.T


def refactorize(left: Array, right: Array, budget: Budget) -> tuple[Array, Array]:
    """`factorize(left · right)` without forming the product."""
    basis, triangle = namespace(left).linalg.qr(left)
    small, right = factorize(triangle @ right, budget)
    return basis @ small, right


def _rank(s: Array, budget: Budget) -> int:
    xp = namespace(s)
    rank = s.shape[0]
    if budget.energy is not None:
        held = xp.cumulative_sum(double(s) ** 2)
        rank = 1 + int(xp.sum(held < budget.energy * held[-1]))
    return int(min(rank, s.shape[0], budget.rank or rank))


def _leading_directions(tall: Array, rank: int) -> Array:
    """The leading right singular vectors, by block Krylov iteration from a fixed start; (m, k) -> (k, rank).

    Plain subspace iteration stalls on the flat spectra of fine-tuning noise. Keeping every block does not.
    """
    xp = namespace(tall)
    start = np.random.default_rng(0).standard_normal((tall.shape[1], rank + _OVERSAMPLING), dtype=np.float32)
    basis = xp.linalg.qr(like(start, tall))[0]
    images = [tall @ basis]
    for _ in range(5):
        # Householder QR of everything gives directions orthogonal to the earlier ones even once the range runs out.
        block = xp.linalg.qr(xp.concat([basis, tall.T @ images[-1]], axis=1))[0][:, basis.shape[1] :]
        basis = xp.concat([basis, block], axis=1)
        images.append(tall @ block)
    _, mix = gram_spectrum(xp.concat(images, axis=1))
    return basis @ mix[:, :rank]
