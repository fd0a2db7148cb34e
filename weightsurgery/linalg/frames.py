"""Orthonormal bases of a tall matrix's column space, as the matrix times a small whitener. None is ever formed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from weightsurgery.linalg.arrays import Array, failures, like, namespace
from weightsurgery.linalg.panels import Panels, gram, multiply
from weightsurgery.linalg.svd import present_spectrum


@dataclass(frozen=True)
class Frame:
    """Q = tall · whitener; (m, k), (k, rank). Products with Q are computed in the whitener's dtype."""

    tall: Panels
    whitener: Array

    def coordinates(self, columns: Panels) -> Array:
        """Qᵀ · columns."""
        return multiply(self.whitener.T, self.tall.cast(self.whitener).inner(columns))

    def combined(self, coordinates: Array, prototype: Array, onto: Array | None = None) -> Array:
        """Q · coordinates in the dtype of `prototype`, alone or added onto an array."""
        return self.tall.times(multiply(self.whitener, coordinates), prototype=prototype, onto=onto)


def cholesky_frame(tall: Panels, prototype: Array) -> Frame | None:
    """In the dtype of `prototype`; None where that is too coarse, since the error grows as ε·κ²."""
    with np.errstate(all="ignore"):
        products = tall.cast(prototype).inner()
        try:
            whitener = _whitener(products)
        except failures(prototype):
            return None
        squared_condition = largest_eigenvalue(lambda x: products @ x, products)
        squared_condition *= largest_eigenvalue(lambda x: whitener @ (whitener.T @ x), products)
    limit = 400 if prototype.dtype == namespace(prototype).float32 else 1e10
    return Frame(tall, whitener) if 0.5 < squared_condition < limit else None


def singular_frame(tall: Panels) -> Frame:
    """For any rank and condition, in float64, and up to the numerical rank."""
    s, v = present_spectrum(tall)
    return Frame(tall, v / s)


def largest_eigenvalue(apply: Callable[[Array], Array], prototype: Array) -> float:
    """An estimate from below, by a few power iterations, for a symmetric map of the size of `prototype`."""
    xp, size = namespace(prototype), 1.0
    vector = like(np.cos(np.arange(prototype.shape[0]) ** 2.0), prototype)
    for _ in range(5):
        vector = apply(vector / size)
        size = float(xp.linalg.vector_norm(vector))
        if not size:
            break
    return size


def _whitener(products: Array) -> Array:
    """The inverse of the upper Cholesky factor, by halves: the array API has no triangular solve."""
    xp, half = namespace(products), products.shape[0] // 2
    if half <= 16:
        return xp.linalg.inv(xp.linalg.cholesky(products)).T
    whitener = xp.zeros_like(products)
    whitener[:half, :half] = first = _whitener(products[:half, :half])
    corner = multiply(first.T, products[:half, half:])
    whitener[half:, half:] = second = _whitener(products[half:, half:] - gram(corner))
    whitener[:half, half:] = -multiply(first, multiply(corner, second))
    return whitener
