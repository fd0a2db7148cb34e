"""Cheap questions about tensors' values: are they equal, are they alike, and what identifies them."""

import hashlib
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import xxhash

from weightsurgery.tensors import precision
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor, spans

# Matching matrices have a median cosine of 0.997 or more in related models and of about 0 in separately trained ones.
RELATED = 0.5
_STRETCHES = 32
_VOTERS = 64
Item = TypeVar("Item")


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether `first` equals `second`, rounded to its dtype if need be. It stops at the first difference."""
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    if first.dtype != second.dtype and not {first.dtype, second.dtype} <= precision.FLOATS:
        return False
    head = min(first.size, 1024)
    for span in ((0, head), *spans(head, first.size)):
        other = (
            second.raw(*span) if second.dtype == first.dtype else precision.convert(second.values(*span), first.dtype)
        )
        if not np.array_equal(first.raw(*span).view(np.uint8), other.view(np.uint8)):
            return False
    return True


def sample(tensor: Tensor, count: int = 4096) -> Values:
    """About `count` values from stretches spread over the tensor; the places depend on its size alone."""
    if tensor.size <= count:
        return tensor.values(0, tensor.size)
    length = count // _STRETCHES
    starts = (index * (tensor.size - length) // (_STRETCHES - 1) for index in range(_STRETCHES))
    return np.concatenate([tensor.values(start, start + length) for start in starts])


def direction(tensor: Tensor, *, centred: bool = False) -> Values:
    """A sample of unit length, whose dot products are cosines (centred: correlations). NaN if there is none."""
    with np.errstate(all="ignore"):
        values = sample(tensor).astype(np.float64)
        if centred and values.size:
            values -= values.mean()
        return values / np.sqrt(values @ values)


def cosine(first: Tensor, second: Tensor) -> float:
    """Between samples of two equally shaped tensors. NaN if either sample is zero."""
    return float(direction(first) @ direction(second))


def median(cosines: Iterable[float | None]) -> float | None:
    """The median of those cosines that are defined."""
    defined = [each for each in cosines if each is not None and np.isfinite(each)]
    return statistics.median(defined) if defined else None


def median_cosine(pairs: Sequence[tuple[Tensor, Tensor]]) -> float | None:
    """The median cosine of equally shaped pairs, from samples of at most 64 pairs."""
    return median(cosine(first, second) for first, second in spread(pairs, _VOTERS))


def spread(layers: Sequence[Item], count: int) -> Sequence[Item]:
    """At most `count` of them. A golden-ratio stride cannot lock onto one layer type, as a whole-number stride can."""
    if len(layers) <= count:
        return layers
    return [layers[int(index * 0.6180339887 % 1 * len(layers))] for index in range(count)]


def exact_digest(tensor: Tensor) -> str:
    """Identifies a tensor by all of its values, whatever dtype holds them."""
    digest = hashlib.sha256()
    with np.errstate(over="ignore"):
        for block in tensor.blocks():
            digest.update((block.astype(np.float32, copy=False) + np.float32(0)).data)
    return digest.hexdigest()[:16]


def sampled_digest(tensor: Tensor, count: int = 4096) -> str:
    """Identifies a tensor by a sample of its values, rounded to bfloat16 so that a bfloat16 copy counts as the same."""
    return hashlib.sha256(precision.convert(sample(tensor, count), "BF16").tobytes()).hexdigest()[:16]


def whole_digest(tensor: Tensor) -> str:
    """Identifies all of a tensor's values rounded to bfloat16 and, after a colon, in float32 where that differs."""
    rounded, wide, has_more_digits = xxhash.xxh3_64(), xxhash.xxh3_64(), False
    for span in spans(0, tensor.size):
        if tensor.dtype == "BF16":
            rounded.update(tensor.raw(*span).data)
            continue
        with np.errstate(over="ignore"):
            values = tensor.values(*span).astype(np.float32, copy=False)
        has_more_digits = has_more_digits or bool((values.view(np.uint32) << 16).any())
        wide.update(values.data)
        rounded.update(precision.convert(values, "BF16").data)
    return rounded.hexdigest() + (f":{wide.hexdigest()}" if has_more_digits else "")


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Identifies a checkpoint, whatever its sharding, by its names, its shapes and the first values of each tensor."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.shape)).encode())
        digest.update(tensor.raw(0, min(tensor.size, 256)).tobytes())
    return digest.hexdigest()[:16]
