"""The SVD in a gauge that every library and machine reproduces."""

from dataclasses import dataclass

from weightsurgery.linalg.arrays import Array, double, namespace

_EPSILON = 2.0**-52
# Singular values below this share of the largest are rounding noise of float32 weights.
RANK_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Basis:
    """matrix = u diag(s) vt, in float64; (m, k), (k,), (k, n) with k = min(m, n)."""

    u: Array
    s: Array
    vt: Array
    distinct: bool
    """The singular values are distinct and not zero, so each pair of vectors is determined up to its sign."""
    reproducible: bool
    """The signs are determined too: no u_i has its two largest entries tied with opposite signs."""


def gauge_fixed_svd(matrix: Array) -> Basis:
    """The thin SVD in float64, with the largest-magnitude entry of each u_i positive."""
    matrix = double(matrix)
    xp = namespace(matrix)
    quick = _through_gram(matrix)
    if quick is not None:
        return quick
    u, s, vt = xp.linalg.svd(matrix, full_matrices=False)
    return _signed(u, s, vt, error=_EPSILON * s[0] / _gaps(s) if are_distinct(s) else None)


def repeated_below(k: int) -> float:
    """The gap, as a share of σ₁, under which two of k singular values count as one.

    Rounding to float32 splits equal values by up to 1e-7. Large layers have gaps like that by chance, and there
    the limit is 1e-9, under which float64 itself no longer determines the vectors.
    """
    return max(1e-9, min(RANK_TOLERANCE, 1e-5 / k))


def are_distinct(s: Array) -> bool:
    return bool(s[-1] > RANK_TOLERANCE * s[0]) and bool(namespace(s).min(_gaps(s)) > repeated_below(len(s)) * s[0])


def gram_spectrum(tall: Array) -> tuple[Array, Array]:
    """Singular values, descending, and right vectors (as columns) of a tall matrix, from eigh(AᵀA); (k,), (k, k).

    Squaring halves the digits: a singular value below σ₁·√ε is noise.
    """
    return spectrum_of_gram(tall.T @ tall)


def spectrum_of_gram(gram: Array) -> tuple[Array, Array]:
    xp = namespace(gram)
    squares, vectors = xp.linalg.eigh(gram)
    # Selecting the columns copies them; BLAS cannot use a view with negative strides.
    order = xp.arange(squares.shape[0] - 1, -1, -1, device=gram.device)
    return xp.sqrt(xp.clip(squares[order], 0.0, None)), vectors[:, order]


def _through_gram(matrix: Array) -> Basis | None:
    """The same basis two to four times faster, where a bound on the error shows that it is the same."""
    xp = namespace(matrix)
    wide = matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if wide else matrix
    s, short = gram_spectrum(tall)
    separation = _gaps(s) * s
    if not (are_distinct(s) and bool(xp.min(separation) > 1e7 * _EPSILON * s[0] ** 2)):
        return None
    long = tall @ (short / s)
    u, v = (short, long) if wide else (long, short)
    basis = _signed(u, s, v.T, error=_EPSILON * s[0] ** 2 / separation)
    return basis if basis.reproducible else None


def _gaps(s: Array) -> Array:
    """Each singular value's distance to its nearest neighbour, zero being the last one's lower neighbour."""
    xp = namespace(s)
    below = xp.concat([s[:-1] - s[1:], s[-1:]])
    return xp.minimum(below, xp.concat([below[:1], below[:-1]]))


def _signed(u: Array, s: Array, vt: Array, *, error: Array | None) -> Basis:
    """`error` bounds the rounding error of each vector; None if the vectors are not determined at all."""
    xp = namespace(u)
    lead = xp.max(u, axis=0) + xp.min(u, axis=0)
    signs = 1 - 2 * xp.astype(lead < 0, u.dtype)
    reproducible = error is not None and bool(xp.all(xp.abs(lead) > 100 * error + 1e-12))
    # Flip u and v together, or their product changes.
    u *= signs
    vt *= signs[:, None]
    return Basis(u, s, vt, error is not None, reproducible)


def agreement(basis: Basis, reference: Basis) -> Array:
    """For each pair, the sign that makes u·u_ref + v·v_ref ≥ 0; (k,)."""
    xp = namespace(basis.u)
    overlap = xp.sum(basis.u * reference.u, axis=0) + xp.sum(basis.vt * reference.vt, axis=1)
    return 1 - 2 * xp.astype(overlap < 0, overlap.dtype)
