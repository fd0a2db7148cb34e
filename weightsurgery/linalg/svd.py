"""The SVD in a gauge that every library and machine reproduces."""

from dataclasses import dataclass

from weightsurgery.linalg.arrays import Array, double, empty, like, namespace
from weightsurgery.linalg.panels import Panels, multiply

EPSILON = 2.0**-52
# Singular values below this share of the largest are rounding noise of float32 weights.
RANK_TOLERANCE = 1e-7
# The bound that every singular vector's error is kept under.
_VECTOR_ERROR = 1e-7


@dataclass(frozen=True)
class Basis:
    """matrix = U diag(s) Vᵀ. `long` is the (m, k) one of U and V, and `short` the (k, k) one; s is in float64."""

    long: Panels
    s: Array
    short: Array
    distinct: bool
    """The singular values are distinct and not zero, so each pair of vectors is determined up to its sign."""
    reproducible: bool
    """The signs are determined too: no u_i has its two largest entries tied with opposite signs."""

    @property
    def sides(self) -> tuple[Panels, Panels]:
        """U and V."""
        return (Panels.of(self.short), self.long) if self.long.turned else (self.long, Panels.of(self.short))

    def coefficients(self, matrix: Panels) -> Array:
        """Uᵀ · matrix · V; (k, k)."""
        return self.long.restored(multiply(self.long.inner(matrix), self.short))

    def expanded(self, core: Array, onto: Array | None = None) -> Array:
        """U · core · Vᵀ, alone or added onto a matrix."""
        turn = self.long.restored
        return turn(self.long.times(multiply(turn(core), self.short.T), onto=None if onto is None else turn(onto)))


def gauge_fixed_svd(matrix: Panels, *, prototype: Array | None = None) -> Basis:
    """The thin SVD of a tall matrix, with the largest-magnitude entry of each u_i positive.

    The vectors are determined in float64, and held in the dtype of `prototype` if there is one.
    """
    prototype = double(empty(matrix.prototype)) if prototype is None else prototype
    quick = _through_gram(matrix, prototype)
    if quick is not None:
        return quick
    long, s, short = namespace(prototype).linalg.svd(double(matrix.whole()), full_matrices=False)
    found = Panels.of(long, turned=matrix.turned)
    error = EPSILON * s[0] / _gaps(s) if are_distinct(s) else None
    return _signed(found, s, short.T, _leads(Panels.of(short.T) if matrix.turned else found), error, prototype)


def repeated_below(k: int) -> float:
    """The gap, as a share of σ₁, under which two of k singular values count as one.

    Rounding to float32 splits equal values by up to 1e-7. Large layers have gaps like that by chance, and there
    the limit is 1e-9, under which float64 itself no longer determines the vectors.
    """
    return max(1e-9, min(RANK_TOLERANCE, 1e-5 / k))


def are_distinct(s: Array) -> bool:
    return bool(s[-1] > RANK_TOLERANCE * s[0]) and bool(namespace(s).min(_gaps(s)) > repeated_below(len(s)) * s[0])


def exact_gram(tall: Panels) -> Array:
    return tall.cast(double(empty(tall.prototype))).inner()


def spectrum_of_gram(gram: Array) -> tuple[Array, Array]:
    """Singular values, descending, and right vectors (as columns) of A, from AᵀA; (k,), (k, k).

    Squaring halves the digits: a singular value below σ₁·√ε is noise, until it is `sharpened`.
    """
    xp = namespace(gram)
    squares, vectors = xp.linalg.eigh(gram)
    # Selecting the columns copies them; BLAS cannot use a view with negative strides.
    order = xp.arange(squares.shape[0] - 1, -1, -1, device=gram.device)
    return xp.sqrt(xp.clip(squares[order], 0.0, None)), xp.take(vectors, order, axis=1)


def sharpened(tall: Panels, s: Array, v: Array, weak: Array) -> tuple[Array, Array]:
    """The spectrum with the directions that `weak` marks worked out again, among themselves and without squaring."""
    xp = namespace(v)
    if bool(xp.any(weak)):
        chosen = v[:, weak]
        triangle = chosen[:0]
        for panel in tall.cast(v):
            triangle = xp.linalg.qr(xp.concat([triangle, panel @ chosen]))[1]
        _, s[weak], mix = xp.linalg.svd(triangle)
        v[:, weak] = chosen @ mix.T
    return s, v


def present_spectrum(tall: Panels) -> tuple[Array, Array]:
    """Singular values and right vectors up to the numerical rank, in float64."""
    s, v = spectrum_of_gram(exact_gram(tall))
    s, v = sharpened(tall, s, v, s < 0.03 * s[0])
    present = s > RANK_TOLERANCE * s[0]
    return s[present], v[:, present]


def _through_gram(tall: Panels, prototype: Array) -> Basis | None:
    """The same basis several times faster, where a bound on the error shows that it is the same."""
    s, short = spectrum_of_gram(exact_gram(tall))
    xp = namespace(s)
    # v_i is uncertain by ε σ₁² / (σ_i · gap), and A v_i takes in the uncertainty of the weakest direction's too.
    s, short = sharpened(tall, s, short, s * xp.minimum(_gaps(s), s[-1]) * _VECTOR_ERROR < EPSILON * s[0] ** 2)
    if not are_distinct(s):
        return None
    error = xp.clip(EPSILON * s[0] ** 2 / (_gaps(s) * s), None, _VECTOR_ERROR) + EPSILON * s[0] / _gaps(s)
    mix = short / s
    long = _long_side(tall, mix, s, prototype).kept()
    leads = like(_leads(Panels.of(short) if tall.turned else long), s)
    if prototype.dtype != s.dtype and not tall.turned:
        close = xp.abs(leads) < 2e-6 * s[0] / s  # float32 cannot be trusted with these.
        if bool(xp.any(close)):
            leads[close] = _leads(Panels.of(tall.times(mix[:, close])))
    basis = _signed(long, s, short, leads, error, prototype)
    return basis if basis.reproducible else None


def _long_side(tall: Panels, mix: Array, s: Array, prototype: Array) -> Panels:
    """tall · mix. Directions far weaker than the typical one come out of a cancellation, and need float64."""
    xp = namespace(s)
    strong = int(xp.sum(64 * s**2 > xp.mean(s**2))) if prototype.dtype != s.dtype else len(s)
    rounded, exact = like(mix, prototype), xp.asarray(mix[:, strong:], copy=True)

    def of_panel(panel: Array) -> Array:
        rows = Panels.of(panel, turned=tall.turned)
        long = rows.times(rounded)
        if exact.shape[1]:
            long[:, strong:] = rows.times(exact, prototype=prototype)
        return long

    return tall.mapped(of_panel, prototype)


def _gaps(s: Array) -> Array:
    """Each singular value's distance to its nearest neighbour, zero being the last one's lower neighbour."""
    xp = namespace(s)
    below = xp.concat([s[:-1] - s[1:], s[-1:]])
    return xp.minimum(below, xp.concat([below[:1], below[:-1]]))


def _leads(u: Panels) -> Array:
    """By how much each column's largest entry outweighs its most negative one."""
    xp = namespace(u.prototype)
    highs, lows = zip(*((xp.max(panel, axis=0), xp.min(panel, axis=0)) for panel in u), strict=True)
    return xp.max(xp.stack(highs), axis=0) + xp.min(xp.stack(lows), axis=0)


def _signs(negative: Array, prototype: Array) -> Array:
    return 1 - 2 * like(negative, prototype)


def _signed(long: Panels, s: Array, short: Array, leads: Array, error: Array | None, prototype: Array) -> Basis:
    """`error` bounds the rounding error of each vector; None if the vectors are not determined at all."""
    xp, signs = namespace(s), _signs(leads < 0, prototype)
    reproducible = error is not None and bool(xp.all(xp.abs(leads) > 100 * error + 1e-12))
    # Flip u and v together, or their product changes.
    long = long.cast(prototype).mapped(lambda panel: panel * signs).kept()
    return Basis(long, s, like(short, prototype) * signs, error is not None, reproducible)


def agreement(basis: Basis, reference: Basis) -> Array:
    """For each pair, the sign that makes u·u_ref + v·v_ref ≥ 0; (k,)."""
    xp = namespace(basis.short)
    sides = zip(basis.sides, reference.sides, strict=True)
    overlap = sum(xp.sum(own * other, axis=0) for pair in sides for own, other in zip(*pair, strict=True))
    return _signs(overlap < 0, basis.short)
