"""Model Stock: the mean update, shortened by how much the updates disagree."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from weightsurgery.ops.merge.method import Merge, MergeMethod
from weightsurgery.ops.merge.products import inner_products
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Mapped, Sum, Weighted


def model_stock(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    """The mean update times N cos θ / (1 + (N − 1) cos θ), with θ the mean angle between the N updates."""
    count, shape = len(updates), merge.base.shape
    width = shape[-1] if merge.shared["filter_wise"] and len(shape) > 1 else None
    products = inner_products(updates, width)
    norms = np.sqrt(np.einsum("rii->ri", products))
    cosines = [
        products[:, a, b] / np.maximum(norms[:, a] * norms[:, b], 1e-6) for a, b in combinations(range(count), 2)
    ]
    cosine = np.mean(np.clip(cosines, -1, 1), 0)
    divisor = 1 + (count - 1) * cosine
    shares = np.divide(cosine, divisor, out=np.zeros_like(cosine), where=~(np.abs(divisor) < 1e-6))
    if width is None:
        return Weighted(updates, [float(shares[0])] * count)
    return Mapped(lambda start, total: total * shares[np.arange(start, start + total.size) // width], Sum(*updates))


METHODS = [MergeMethod("model_stock", model_stock, {"filter_wise": False}, switches=("filter_wise",), inputs=(2, None))]
