"""The one place that decides precision: how stored values widen for arithmetic and round back.

Dtypes go by their safetensors codes. bfloat16 is held as uint16, and both 16-bit formats convert through
integer operations: NumPy vectorises those, which makes them three to five times faster than its own casts
or those of ml_dtypes (whose import alone takes half a second).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

_DTYPES = {
    "F64": ("float64", "<f8"),
    "F32": ("float32", "<f4"),
    "F16": ("float16", "<f2"),
    "BF16": ("bfloat16", "<u2"),
    "C64": ("complex64", "<c8"),
    "BOOL": ("bool", "?"),
    **{f"I{8 * size}": (f"int{8 * size}", f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": (f"uint{8 * size}", f"<u{size}") for size in (1, 2, 4, 8)},
}
LONG_NAME = {code: name for code, (name, _) in _DTYPES.items()}
CODE = {name: code for code, name in LONG_NAME.items()}
STORAGE = {code: np.dtype(layout) for code, (_, layout) in _DTYPES.items()}

# The smallest magnitude that rounds to infinity in each float format.
_OVERFLOW = {"F64": float("inf"), "F32": 2.0**128 - 2.0**103, "F16": 65520.0, "BF16": 2.0**128 - 2.0**119}
FLOATS = frozenset(_OVERFLOW)


def working(*dtypes: str) -> str:
    """The dtype of arithmetic on tensors of these dtypes."""
    return "F64" if "F64" in dtypes else "F32"


def widen(raw: Values, dtype: str) -> Values:
    """Flat stored values in their working dtype, exactly. The result is `raw` itself if it already has it."""
    if dtype == "BF16":
        # Zero-extending into a buffer that is two bytes off does the cast and the shift in one pass.
        halves = np.empty(2 * raw.size + 2, np.uint16)
        halves[0] = 0
        halves[1:-1].view(np.uint32)[:] = raw
        return halves[:-2].view(np.float32)
    if dtype == "F16" and raw.size and (raw.view(np.uint16) & 0x7C00).max() < 0x7C00:
        bits = raw.view(np.int16).astype(np.int32).view(np.uint32)
        bits <<= 13
        bits &= 0x8FFFE000
        values = bits.view(np.float32)
        values *= 2.0**112  # The two formats' exponent biases differ by 112.
        return values
    return raw.astype(STORAGE[working(dtype)], copy=False)


def fits(values: Values, dtype: str) -> bool:
    """Whether every value stays finite when rounded to `dtype`."""
    limit = _OVERFLOW[dtype]
    return values.size == 0 or (float(values.max()) < limit and float(values.min()) > -limit)


def narrow(values: Values, dtype: str) -> Values:
    """Flat values that fit `dtype`, rounded to it (to nearest, ties to even), in its storage form."""
    if dtype == "BF16":
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        halves = np.empty(2 * values.size + 2, np.uint16)
        rounded = np.right_shift(bits, 16, out=halves[:-2].view(np.uint32))
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        return halves[1:-1].view(np.uint32).astype(np.uint16)  # As in `widen`, the offset stands in for a shift.
    if dtype == "F16" and values.dtype == np.float32:
        return _to_half(values)
    return values.astype(STORAGE[dtype], copy=False)


def _to_half(values: Values) -> Values:
    # Adding 2^13 times a value's own power of two makes the FPU round it at float16's last place, and
    # leaves the 11 significant bits at the bottom of the sum.
    size = np.abs(values)
    power = np.maximum(size, np.float32(2.0**-14)).view(np.uint32)
    power &= 0x7F800000
    power += 13 << 23
    size += power.view(np.float32)
    bits = size.view(np.uint32)
    power >>= 13
    power -= 126 << 10
    bits += power
    half = bits.astype(np.uint16)
    sign = (values.view(np.uint32) >> 16).astype(np.uint16)
    sign &= 0x8000
    half |= sign
    return half.view(np.float16)


def convert(values: Values, dtype: str) -> Values:
    """Like `narrow`, for values that may hold NaN or Inf on purpose, as masks do."""
    if fits(values, dtype):
        return narrow(values, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != "BF16":
            return values.astype(STORAGE[dtype])
        return narrow(np.where(np.isnan(values), np.float32("nan"), values), dtype)
