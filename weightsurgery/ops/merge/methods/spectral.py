"""TSV-Merge and Iso-C, which work on the singular directions of layers. Both average every other weight."""

from collections.abc import Sequence

from weightsurgery.linalg.arrays import Array, namespace
from weightsurgery.linalg.panels import Panels, multiply
from weightsurgery.linalg.procrustes import nearest_orthogonal
from weightsurgery.linalg.svd import exact_gram, spectrum_of_gram
from weightsurgery.ops.merge.method import Merge, MergeMethod, weighted_sum
from weightsurgery.ops.merge.rounding import without_rounding
from weightsurgery.tensors.matrices import as_tensor, upright
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Scaled, Zeros

# In an update found by subtracting float32 weights, directions weaker than this share of the strongest are rounding.
_NOISE = 1e-5


def _mean(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    return weighted_sum(updates, [merge.shared["lambda"] * weight / len(updates) for weight in merge.weights])


def _strong_directions(tall: Panels, most: int | None = None) -> tuple[Array, Array]:
    """The singular values above float32's noise, and their right vectors."""
    s, v = spectrum_of_gram(exact_gram(tall))
    strong = namespace(s).arange(int((s[:most] > _NOISE * s[0]).sum()), device=s.device)
    return s[strong], v[:, strong]


def task_singular_vectors(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    """Each of N updates keeps its leading k/N directions. The vectors of each side are then made orthogonal."""
    if not merge.is_layer:
        return _mean(merge, updates)
    parts = []
    for update, entry, weight in zip(updates, merge.entries, merge.weights, strict=True):
        tall = upright(Scaled(without_rounding(update, [entry], [merge.scale], merge.put), weight), merge.put)
        s, v = _strong_directions(tall, max(1, tall.shape[1] // len(updates)))
        parts.append((tall.times(v / s), s, v))
    long, s, short = (namespace(s).concat(part, axis=-1) for part in zip(*parts, strict=True))
    parts.clear()
    if not len(s):
        return Zeros(merge.base)
    long = Panels.of(nearest_orthogonal(long), turned=tall.turned)
    merged = tall.restored(long.times((nearest_orthogonal(short) * s).T, prototype=tall.prototype))
    return Scaled(as_tensor(merged, updates[0]), merge.shared["lambda"])


def isotropic(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    """The summed update, with each of its singular values replaced by their mean."""
    if not merge.is_layer:
        return _mean(merge, updates)
    factors = [merge.scale * weight for weight in merge.weights]
    total = without_rounding(weighted_sum(updates, merge.weights), merge.entries, factors, merge.put)
    tall = upright(total, merge.put)
    s, v = _strong_directions(tall)
    levelling = multiply(v * (s.sum() / max(1, len(s)) / s), v.T)
    merged = tall.restored(tall.times(levelling, prototype=tall.prototype))
    return Scaled(as_tensor(merged, total), merge.shared["lambda"])


METHODS = [
    MergeMethod("tsv", task_singular_vectors, {"weight": 1.0, "lambda": 1.0}, factorises=True),
    MergeMethod("iso_c", isotropic, {"weight": 1.0, "lambda": 1.0}, factorises=True),
]
