"""Sums of updates. TIES, DARE, DELLA and breadcrumbs first drop entries of each, and may then elect a sign."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from weightsurgery.ops.merge import sparsify
from weightsurgery.ops.merge.method import Merge, MergeMethod, weighted_sum
from weightsurgery.ops.merge.sparsify import Mask
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Weighted, Zeros

Sparsifier = Callable[[Tensor, Mapping[str, float], Sequence[int]], Mask]
"""From an update, its input's parameters and a seed, which of its entries to keep."""
Combiner = Callable[[Merge, Sequence[Tensor]], Tensor]


def task_arithmetic(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    """λ Σ wᵢ τᵢ."""
    return weighted_sum(updates, [merge.shared["lambda"] * weight for weight in merge.normalised_weights])


class _Elected(Weighted):
    """Σ wᵢ xᵢ over the terms that have the sign of the whole sum; normalised, over those terms' weights."""

    def __init__(self, parts: Sequence[Tensor], weights: Sequence[float], *, normalize: bool) -> None:
        super().__init__(parts, weights)
        self._normalize = normalize

    def values(self, start: int, stop: int) -> Values:
        terms = [self.term(index, start, stop) for index in range(len(self.parts))]
        positive = sum(terms[1:], terms[0]) >= 0
        total, divisor = np.zeros_like(terms[0]), np.zeros_like(terms[0])
        for term, weight in zip(terms, self.weights, strict=True):
            agrees = (((term > 0) == positive) & (term != 0)).astype(term.dtype)
            term *= agrees
            total += term
            agrees *= weight
            divisor += agrees
        if self._normalize:
            divisor += divisor == 0
            total /= divisor
        return total


def _by_election(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    elected = _Elected(updates, merge.weights, normalize=bool(merge.shared["normalize"]))
    return weighted_sum([elected], [merge.shared["lambda"]])


def _sparsely(sparsifier: Sparsifier, combine: Combiner, merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    def sparse(index: int, update: Tensor) -> Tensor:
        if merge.own[index]["density"] >= 1 or isinstance(update, Zeros):
            return update
        mask = sparsifier(update, merge.own[index], [merge.seeds[0], index, merge.seeds[1]])
        return sparsify.masked(update, mask, rescale=bool(merge.shared["rescale"]))

    return combine(merge, [sparse(index, update) for index, update in enumerate(updates)])


def _largest(update: Tensor, own: Mapping[str, float], _: Sequence[int]) -> Mask:
    return sparsify.largest(update, max(1, int(own["density"] * update.size)) if own["density"] else 0)


def _at_random(_: Tensor, own: Mapping[str, float], seed: Sequence[int]) -> Mask:
    return sparsify.at_random(own["density"], seed)


def _by_rank(update: Tensor, own: Mapping[str, float], seed: Sequence[int]) -> Mask:
    return sparsify.by_rank(update, own["density"], own["epsilon"], seed)


def _without_outliers(update: Tensor, own: Mapping[str, float], _: Sequence[int]) -> Mask:
    return sparsify.without_outliers(update, own["density"], own["gamma"])


_PARAMETERS = {"weight": 1.0, "lambda": 1.0, "normalize": False}
_FRACTIONS = ("density", "gamma", "epsilon")


def _sparse_method(name: str, sparsifier: Sparsifier, combine: Combiner, **defaults: float) -> MergeMethod:
    return MergeMethod(
        name,
        partial(_sparsely, sparsifier, combine),
        {**_PARAMETERS, "density": 1.0, "rescale": False, **defaults},
        own_parameters=("weight", *_FRACTIONS),
        switches=("normalize", "rescale"),
        fractions=_FRACTIONS,
    )


METHODS = [
    MergeMethod("task_arithmetic", task_arithmetic, _PARAMETERS, switches=("normalize",), streams=True),
    _sparse_method("ties", _largest, _by_election, normalize=True),
    _sparse_method("dare_linear", _at_random, task_arithmetic, rescale=True),
    _sparse_method("dare_ties", _at_random, _by_election, rescale=True),
    _sparse_method("della", _by_rank, _by_election, normalize=True, rescale=True, epsilon=0.15),
    _sparse_method("della_linear", _by_rank, task_arithmetic, rescale=True, epsilon=0.15),
    _sparse_method("breadcrumbs", _without_outliers, task_arithmetic, gamma=0.01),
    _sparse_method("breadcrumbs_ties", _without_outliers, _by_election, gamma=0.01),
]
