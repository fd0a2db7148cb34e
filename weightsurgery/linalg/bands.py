"""Bands: the entries of a k × k matrix with |i − j| ≤ off_diag, as a vector in row-major order."""

from functools import lru_cache

import numpy as np

from weightsurgery.linalg.arrays import Array, namespace


def band_size(k: int, off_diag: int) -> int:
    width = min(off_diag, k - 1)
    return k * (2 * width + 1) - width * (width + 1)


@lru_cache(maxsize=32)
def band_indices(k: int, off_diag: int) -> tuple[Array, Array]:
    """The row and the column of each entry."""
    width = min(off_diag, k - 1)
    rows = np.repeat(np.arange(k), 2 * width + 1)
    columns = rows + np.tile(np.arange(-width, width + 1), k)
    inside = (columns >= 0) & (columns < k)
    return rows[inside], columns[inside]


def to_matrix(band: Array, k: int, off_diag: int) -> Array:
    """(band_size,) -> (k, k). Under torch, gradients flow back to the band."""
    core = namespace(band).zeros((k, k), dtype=band.dtype, device=band.device)
    core[band_indices(k, off_diag)] = band
    return core


def from_matrix(core: Array, off_diag: int) -> Array:
    """(k, k) -> (band_size,), dropping what lies outside the band."""
    return core[band_indices(core.shape[0], off_diag)]


def times(core: Array, off_diag: int, matrix: Array) -> Array:
    """core · matrix for a (k, k) core that is zero outside the band, without most of the zeros' work."""
    blocks = [(slice(at, at + 32), slice(max(0, at - off_diag), at + 32 + off_diag)) for at in range(0, len(core), 32)]
    return namespace(core).concat([core[rows, reach] @ matrix[reach] for rows, reach in blocks])
