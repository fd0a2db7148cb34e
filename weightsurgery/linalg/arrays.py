"""The few array operations that the array API standard leaves to each library or device."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any
Put = Callable[[NDArray[Any]], Array]
"""Moves values to the device that computes."""


def stay(values: NDArray[Any]) -> Array:
    """The `Put` of NumPy."""
    return values


def namespace(array: Array) -> Any:
    # NumPy 2 follows the standard by itself, and its compatibility wrapper is slow to import.
    if isinstance(array, np.ndarray):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def double(array: Array) -> Array:
    """The array in float64: on its own device, or on the CPU for Apple's GPUs, which have no float64."""
    xp = namespace(array)
    return xp.astype(array.cpu() if str(array.device).startswith("mps") else array, xp.float64, copy=False)


def like(array: Array, prototype: Array) -> Array:
    """The array in the library, in the dtype and on the device of `prototype`."""
    if str(array.device).startswith("mps"):
        array = array.to(prototype.device)  # It cannot widen and move in one go.
    return namespace(prototype).asarray(array, dtype=prototype.dtype, device=prototype.device)


def empty(prototype: Array) -> Array:
    """An array without elements, to stand for a dtype and a device."""
    return namespace(prototype).zeros(0, dtype=prototype.dtype, device=prototype.device)


def to_numpy(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else np.asarray(array.detach().cpu().numpy())


def identity(prototype: Array) -> Array:
    """The identity matrix with as many rows as `prototype` has columns."""
    return namespace(prototype).eye(prototype.shape[1], dtype=prototype.dtype, device=prototype.device)


def energy(array: Array) -> float:
    """The squared Frobenius norm."""
    flat = namespace(array).reshape(array, (-1,))
    if flat.shape[0] <= 1 << 20 and 1e-30 < (total := float(flat @ flat)) < 1e30:
        return total
    # In float32 the squares would have left its range, or the sum would have lost its digits.
    pieces = (double(flat[start : start + (1 << 20)]) for start in range(0, flat.shape[0], 1 << 20))
    return sum((float(piece @ piece) for piece in pieces), 0.0)


def product_energy(left: Array, right: Array) -> float:
    """‖left · right‖², without forming the product where the factors are thin."""
    if 2 * left.shape[1] >= min(left.shape[0], right.shape[1]):
        return energy(left @ right)
    left, right = double(left), double(right)
    return abs(float(((left.T @ left) * (right @ right.T)).sum()))


def failures(array: Array) -> type[Exception]:
    """The exception by which the array's library reports a factorization that broke down."""
    if isinstance(array, np.ndarray):
        return np.linalg.LinAlgError
    import torch

    return torch.linalg.LinAlgError  # type: ignore[attr-defined, no-any-return]
