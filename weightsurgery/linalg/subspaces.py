"""Spectra, leading singular subspaces, and the principal angles between two subspaces."""

from dataclasses import dataclass

from weightsurgery.linalg.arrays import Array, double, namespace
from weightsurgery.linalg.svd import RANK_TOLERANCE, spectrum_of_gram

_PANEL = 1 << 21


@dataclass(frozen=True)
class Leading:
    """All singular values, and the first left and right vectors as columns, in float64."""

    s: Array
    u: Array
    v: Array


def leading(matrix: Array, top: int) -> Leading:
    """With `top` vectors, or as many as the numerical rank. No float64 copy is made of a well-conditioned matrix."""
    if matrix.shape[0] < matrix.shape[1]:
        turned = leading(matrix.T, top)
        return Leading(turned.s, turned.v, turned.u)
    xp = namespace(matrix)
    step = max(matrix.shape[1], _PANEL // matrix.shape[1])
    starts = range(0, matrix.shape[0], step)
    gram = sum(panel.T @ panel for panel in (double(matrix[start : start + step]) for start in starts))
    s, v = spectrum_of_gram(gram) if top else (xp.sqrt(xp.clip(xp.flip(xp.linalg.eigvalsh(gram)), 0.0, None)), None)
    if not s[-1] > 3e-6 * s[0]:  # Below this, the Gram matrix leaves a singular value fewer than five digits.
        s = xp.linalg.svdvals(double(matrix))
    top = min(top, int(xp.sum(s > RANK_TOLERANCE * s[0])))
    if v is None or top == 0:
        return Leading(s, double(matrix[:, :0]), double(matrix[:0].T))
    if not s[top - 1] > 1e-4 * s[0]:
        u, _, vt = xp.linalg.svd(double(matrix), full_matrices=False)
        return Leading(s, u[:, :top], vt[:top].T)
    v = v[:, :top]
    return Leading(s, xp.concat([double(matrix[start : start + step]) @ (v / s[:top]) for start in starts]), v)


def principal_cosines(cross: Array) -> Array:
    """The cosines of the principal angles, descending, from Q₁ᵀ Q₂ of two orthonormal bases."""
    xp = namespace(cross)
    return xp.clip(xp.linalg.svdvals(cross), 0.0, 1.0)
