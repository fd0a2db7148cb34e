"""The weighted average of whole models."""

from collections.abc import Sequence

from weightsurgery.errors import SurgeryError
from weightsurgery.ops.merge.method import Merge, MergeMethod, weighted_sum
from weightsurgery.tensors.tensor import Tensor


def _shares(merge: Merge) -> list[float]:
    if merge.shared["normalize"] and abs(sum(merge.weights)) < 1e-8:
        raise SurgeryError(
            f"The weights for {merge.name} sum to zero, and cannot be normalised. Set normalize to false."
        )
    return merge.normalised_weights


def _excess(merge: Merge) -> float:
    """How much more than one base the result holds: the weights need not sum to one."""
    excess = sum(_shares(merge)) - 1
    return excess if abs(excess) > 1e-12 else 0


def linear(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    """Σ wᵢ (base + τᵢ) − base."""
    return weighted_sum([*updates, merge.base], [*_shares(merge), _excess(merge)])


METHODS = [
    MergeMethod(
        "linear",
        linear,
        {"weight": 1.0, "normalize": True},
        switches=("normalize",),
        shares=_shares,
        interpolates=True,
        streams=True,
        scales_base=lambda merge: bool(_excess(merge)),
    )
]
