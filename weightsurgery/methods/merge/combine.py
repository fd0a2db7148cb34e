"""Combines several updates of one tensor into one."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.tensor import BLOCK, Tensor, spans
from weightsurgery.checkpoint.views import View, Zeros
from weightsurgery.linalg.arrays import Array, Put, namespace
from weightsurgery.linalg.panels import Panels, multiply
from weightsurgery.linalg.procrustes import nearest_orthogonal
from weightsurgery.linalg.svd import exact_gram, spectrum_of_gram
from weightsurgery.residual.matrices import as_tensor, upright

# In an update found by subtracting float32 weights, directions weaker than this share of the strongest are rounding.
_NOISE = 1e-5


class Weighted(View):
    """Σ wᵢ xᵢ."""

    def __init__(self, parts: Sequence[Tensor], weights: Sequence[float]) -> None:
        super().__init__(*parts)
        self._weights = weights

    def term(self, index: int, start: int, stop: int) -> Values:
        values = self.read(index, start, stop)
        if self._weights[index] != 1:
            values *= self._weights[index]
        return values

    def values(self, start: int, stop: int) -> Values:
        total = self.term(0, start, stop)
        for index in range(1, len(self.parts)):
            total += self.term(index, start, stop)
        return total


class Elected(Weighted):
    """TIES: Σ wᵢ xᵢ over the terms that have the sign of the whole sum; normalised, over those terms' weights."""

    def __init__(self, parts: Sequence[Tensor], weights: Sequence[float], *, normalize: bool) -> None:
        super().__init__(parts, weights)
        self._normalize = normalize

    def values(self, start: int, stop: int) -> Values:
        terms = [self.term(index, start, stop) for index in range(len(self.parts))]
        positive = sum(terms[1:], terms[0]) >= 0
        total, divisor = np.zeros_like(terms[0]), np.zeros_like(terms[0])
        for term, weight in zip(terms, self._weights, strict=True):
            agrees = (((term > 0) == positive) & (term != 0)).astype(term.dtype)
            term *= agrees
            total += term
            agrees *= weight
            divisor += agrees
        if self._normalize:
            divisor += divisor == 0
            total /= divisor
        return total


class Mapped(View):
    """An element-wise function of tensors. It also gets the flat index of the block's first element."""

    def __init__(self, function: Callable[..., Values], *parts: Tensor) -> None:
        super().__init__(*parts)
        self._function = function

    def values(self, start: int, stop: int) -> Values:
        blocks = [self.read(index, start, stop) for index in range(len(self.parts))]
        return self._function(start, *blocks).astype(blocks[0].dtype, copy=False)


def _products(parts: Sequence[Tensor], width: int | None = None) -> Values:
    """All inner products, over the whole tensors or over each run of `width` elements; (runs, n, n)."""
    found = []
    for start, stop in spans(0, parts[0].size, max(1, BLOCK // width) * width if width else BLOCK):
        runs = np.stack(
            [part.values(start, stop).reshape(-1, width or stop - start) for part in parts], 1, dtype=np.float64
        )
        found.append(runs @ runs.mT)
    return np.concatenate(found) if width else np.sum(found, 0)


def slerp_weights(first: Tensor, second: Tensor, t: float) -> tuple[float, float]:
    """sin((1 − t)Ω)/sin Ω and sin(tΩ)/sin Ω for the angle Ω between two tensors; 1 − t and t if it is near 0 or π."""
    products = _products([first, second])[0]
    norms = [norm if norm > 1e-8 else 1 for norm in np.sqrt(np.diag(products))]
    cosine = products[0, 1] / (norms[0] * norms[1])
    if not abs(cosine) <= 0.9995:
        return 1 - t, t
    angle = math.acos(cosine)
    return math.sin((1 - t) * angle) / math.sin(angle), math.sin(t * angle) / math.sin(angle)


def model_stock(updates: Sequence[Tensor], *, filter_wise: bool) -> Tensor:
    """The mean update times N cos θ / (1 + (N − 1) cos θ), with θ the mean angle between the N updates."""
    count, first = len(updates), updates[0]
    width = first.shape[-1] if filter_wise and len(first.shape) > 1 else None
    products = _products(updates, width)
    norms = np.sqrt(np.einsum("rii->ri", products))
    pairs = combinations(range(count), 2)
    cosine = np.mean(
        [(products[:, a, b] / np.maximum(norms[:, a] * norms[:, b], 1e-6)).clip(-1, 1) for a, b in pairs], 0
    )
    divisor = 1 + (count - 1) * cosine
    shares = np.divide(cosine, divisor, out=np.zeros_like(cosine), where=~(np.abs(divisor) < 1e-6))
    if width is None:
        return Weighted(updates, [float(shares[0])] * count)
    return Mapped(
        lambda start, total: total * shares[np.arange(start, start + total.size) // width],
        Weighted(updates, [1] * count),
    )


def _strong_directions(tall: Panels, most: int | None = None) -> tuple[Array, Array]:
    """The singular values above the noise, and their right vectors."""
    s, v = spectrum_of_gram(exact_gram(tall))
    strong = namespace(s).arange(int((s[:most] > _NOISE * s[0]).sum()), device=s.device)
    return s[strong], v[:, strong]


def task_singular_vectors(updates: Sequence[Tensor], put: Put) -> Tensor:
    """TSV-Merge: each of N updates keeps its leading k/N directions.

    All left vectors are then made orthogonal, and all right ones.
    """
    parts = []
    for update in updates:
        tall = upright(update, put)
        s, v = _strong_directions(tall, max(1, tall.shape[1] // len(updates)))
        parts.append((tall.times(v / s), s, v))
    long, s, short = (namespace(s).concat(part, axis=-1) for part in zip(*parts, strict=True))
    parts.clear()
    if not len(s):
        return Zeros(updates[0])
    long = Panels.of(nearest_orthogonal(long), turned=tall.turned)
    return as_tensor(tall.restored(long.times((nearest_orthogonal(short) * s).T, model=tall.model)), updates[0])


def isotropic(total: Tensor, put: Put) -> Tensor:
    """Iso-C: the summed update with each of its singular values replaced by their mean."""
    tall = upright(total, put)
    s, v = _strong_directions(tall)
    levelling = multiply(v * (s.sum() / max(1, len(s)) / s), v.T)
    return as_tensor(tall.restored(tall.times(levelling, model=tall.model)), total)
