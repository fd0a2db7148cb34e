"""Spectra, leading singular subspaces, and the principal angles between two subspaces."""

from dataclasses import dataclass

from weightsurgery.linalg.arrays import Array, namespace
from weightsurgery.linalg.panels import Panels
from weightsurgery.linalg.svd import RANK_TOLERANCE, exact_gram, sharpened, spectrum_of_gram

# Below this share of the largest, the Gram matrix leaves a singular value fewer than five digits.
_BLURRED = 3e-6


@dataclass(frozen=True)
class Leading:
    """All singular values, and the first left and right vectors as columns, in float64."""

    s: Array
    u: Array
    v: Array


def leading(tall: Panels, top: int) -> Leading:
    """With `top` vectors, or as many as the numerical rank."""
    products = exact_gram(tall)
    xp = namespace(products)
    if not top:
        s = xp.sqrt(xp.clip(xp.flip(xp.linalg.eigvalsh(products)), 0.0, None))
        if s[-1] > _BLURRED * s[0]:
            return Leading(s, products[:0, :0], products[:0, :0])
    s, v = spectrum_of_gram(products)
    if not (s[-1] > _BLURRED * s[0] and s[min(top, len(s)) - 1] > 1e-4 * s[0]):
        s, v = sharpened(tall, s, v, s < 1e-2 * s[0])
    top = min(top, int(xp.sum(s > RANK_TOLERANCE * s[0])))
    short = xp.asarray(v[:, :top], copy=True)
    long = tall.times(short / s[:top])
    return Leading(s, short, long) if tall.turned else Leading(s, long, short)


def principal_cosines(cross: Array) -> Array:
    """The cosines of the principal angles, descending, from Q₁ᵀ Q₂ of two orthonormal bases."""
    xp = namespace(cross)
    return xp.clip(xp.linalg.svdvals(cross), 0.0, 1.0)
