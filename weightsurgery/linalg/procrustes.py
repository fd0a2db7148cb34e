"""Orthogonal Procrustes between two layers' column spaces, which is all that teleportation needs.

For tall matrices S and T with orthonormal bases Q_S and Q_T, ABRA's Algorithm 1 adds to T

    τ + (Q_T polar(Q_Tᵀ Q_S) − Q_S) Q_Sᵀ τ

whichever bases are chosen, so Cholesky factors can stand in for both SVDs. Without `polar` it is eq. 9.
"""

from dataclasses import dataclass

import numpy as np

from weightsurgery.linalg.arrays import Array, double, energy, failures, identity, like, namespace
from weightsurgery.linalg.svd import RANK_TOLERANCE


@dataclass(frozen=True)
class Alignment:
    """The map x ↦ x + (target · gain − source · loss) sourceᵀ x. `source` and `target` span the two spaces."""

    source: Array
    target: Array
    gain: Array
    loss: Array

    def correction(self, columns: Array) -> Array:
        """What teleportation adds to each column, beyond plain addition; (m, p) -> (m, p)."""
        inside = self.source.T @ like(columns, self.source)
        change = self.target @ (self.gain @ inside)
        change -= self.source @ (self.loss @ inside)
        return like(change, columns)


def align(source: Array, target: Array, *, project: bool = False) -> Alignment:
    """The alignment of two tall (m, k) matrices, by the cheapest route that is accurate for them."""
    xp = namespace(source)
    if source.dtype == target.dtype == xp.float32 and (quick := _through_cholesky(source, target, project)):
        return quick
    source, target = double(source), double(target)
    return _through_cholesky(source, target, project) or _through_svd(source, target, project)


def carry_basis(basis: Array, target: Array, *, project: bool = False) -> Array:
    """An orthonormal basis of the source's column space, teleported: Q_T polar(Q_Tᵀ basis); (m, k) -> (m, k)."""
    rounded = like(basis, target)
    whitener = _whitener(target)
    if whitener is not None:
        rotation = _rotation(whitener.T @ (target.T @ rounded), project)
        if rotation is not None:
            return target @ (whitener @ rotation)
    return like(basis + align(basis, target, project=project).correction(basis), target)


def nearest_orthogonal(matrix: Array) -> Array:
    """argmin ‖Q − matrix‖ over Q with orthonormal columns or rows. Directions that the matrix lacks are left out."""
    u, s, vt = namespace(matrix).linalg.svd(matrix, full_matrices=False)
    present = s > RANK_TOLERANCE * s[0]
    return u[:, present] @ vt[present]


def _through_cholesky(source: Array, target: Array, project: bool) -> Alignment | None:
    if (source_whitener := _whitener(source)) is None or (target_whitener := _whitener(target)) is None:
        return None
    rotation = _rotation(target_whitener.T @ (target.T @ source) @ source_whitener, project)
    if rotation is None:
        return None
    return Alignment(
        source, target, target_whitener @ rotation @ source_whitener.T, source_whitener @ source_whitener.T
    )


def _through_svd(source: Array, target: Array, project: bool) -> Alignment:
    """The route for any rank and condition. Source directions without a partner in the target stay as they are."""
    xp = namespace(source)
    source, target = column_space(source), column_space(target)
    cross = target.T @ source
    if 0 in cross.shape:
        return Alignment(source, target, cross, 0 * identity(source))
    u, cosines, vt = xp.linalg.svd(cross, full_matrices=False)
    if project:
        return Alignment(source, target, cross, vt.T @ vt)
    paired = int(xp.sum(cosines > RANK_TOLERANCE))
    return Alignment(source, target, u[:, :paired] @ vt[:paired], vt[:paired].T @ vt[:paired])


def column_space(tall: Array) -> Array:
    """An orthonormal basis of the column space, up to the numerical rank; (m, k) -> (m, rank)."""
    xp = namespace(tall)
    u, s, _ = xp.linalg.svd(tall, full_matrices=False)
    return u[:, : int(xp.sum(s > RANK_TOLERANCE * s[0]))]


def _whitener(tall: Array) -> Array | None:
    """W with tall · W orthonormal, or None where this dtype is too coarse: the error grows as ε·κ²."""
    xp = namespace(tall)
    with np.errstate(all="ignore"):
        gram = tall.T @ tall
        try:
            whitener = _invert_lower(xp.linalg.cholesky(gram)).T
        except failures(tall):
            return None
        # A few power iterations on the Gram matrix and on its inverse estimate κ².
        top = bottom = like(np.cos(np.arange(gram.shape[0]) ** 2.0), gram)
        for _ in range(5):
            top = gram @ (top / xp.linalg.vector_norm(top))
            bottom = whitener @ (whitener.T @ (bottom / xp.linalg.vector_norm(bottom)))
        squared_condition = float(xp.linalg.vector_norm(top)) * float(xp.linalg.vector_norm(bottom))
    return whitener if 0.5 < squared_condition < (400 if tall.dtype == xp.float32 else 1e10) else None


def _invert_lower(lower: Array) -> Array:
    """The inverse of a lower triangular matrix, in matrix products: the array API has no triangular solve."""
    xp = namespace(lower)
    half = lower.shape[0] // 2
    if half <= 16:
        return xp.linalg.inv(lower)
    inverse = xp.zeros_like(lower)
    inverse[:half, :half] = upper_left = _invert_lower(lower[:half, :half])
    inverse[half:, half:] = lower_right = _invert_lower(lower[half:, half:])
    inverse[half:, :half] = -(lower_right @ (lower[half:, :half] @ upper_left))
    return inverse


def _rotation(cross: Array, project: bool) -> Array | None:
    """polar(cross) by Newton–Schulz iteration, or None if the spaces are too far apart for this dtype.

    The singular values of `cross` are cosines, so it converges unscaled. A cosine c takes about log₁.₅(1/c) + 4
    steps and magnifies rounding by 1/c, so the limit on steps is also the limit on error.
    """
    if project:
        return cross
    single = cross.dtype == namespace(cross).float32
    eye = identity(cross)
    for _ in range(9 if single else 24):
        defect = eye - cross.T @ cross
        cross = cross + 0.5 * (cross @ defect)
        if energy(defect) < (1e-5 if single else 1e-8):  # The step just taken leaves an error below this figure.
            return cross
    return None
