"""Spherical interpolation between two models."""

import math
from collections.abc import Sequence

import numpy as np

from weightsurgery.ops.merge.method import Merge, MergeMethod, weighted_sum
from weightsurgery.ops.merge.products import inner_products
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Sum


def _arc_weights(first: Tensor, second: Tensor, t: float) -> tuple[float, float]:
    """sin((1 − t)Ω)/sin Ω and sin(tΩ)/sin Ω for the angle Ω between two tensors; 1 − t and t if it is near 0 or π."""
    products = inner_products([first, second])[0]
    norms = [norm if norm > 1e-8 else 1 for norm in np.sqrt(np.diag(products))]
    cosine = products[0, 1] / (norms[0] * norms[1])
    if not abs(cosine) <= 0.9995:
        return 1 - t, t
    angle = math.acos(cosine)
    return math.sin((1 - t) * angle) / math.sin(angle), math.sin(t * angle) / math.sin(angle)


def slerp(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    first, second = _arc_weights(Sum(merge.base, updates[0]), Sum(merge.base, updates[1]), merge.shared["t"])
    return weighted_sum([*updates, merge.base], [first, second, first + second - 1])


METHODS = [
    MergeMethod(
        "slerp",
        slerp,
        {"t": 0.5},
        shares=lambda merge: [1 - merge.shared["t"], merge.shared["t"]],
        interpolates=True,
        inputs=(2, 2),
    )
]
