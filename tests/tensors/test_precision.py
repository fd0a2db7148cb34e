"""16-bit conversions against ml_dtypes and NumPy."""

import ml_dtypes
import numpy as np
import pytest

from weightsurgery.tensors import precision

HALVES = [("BF16", ml_dtypes.bfloat16), ("F16", np.float16)]


@pytest.mark.parametrize(("code", "dtype"), HALVES)
def test_every_16_bit_value_widens_exactly(code, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for values in (every, every[np.isfinite(every.astype(np.float32))]):
        found, expected = precision.widen(values.view(precision.STORAGE[code]), code), values.astype(np.float32)
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


@pytest.mark.parametrize(("code", "dtype"), HALVES)
def test_rounding_matches_the_reference_at_and_around_every_tie(code, dtype):
    grid = np.arange(1 << 15, dtype=np.uint16).view(dtype).astype(np.float32)
    grid = grid[np.isfinite(grid)]
    ties = (grid[:-1].astype(np.float64) / 2 + grid[1:] / 2.0).astype(np.float32)
    values = np.concatenate([grid, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32("inf"))])
    values = np.concatenate([values, -values])
    assert precision.fits(values, code)
    np.testing.assert_array_equal(precision.narrow(values, code).view(np.uint16), values.astype(dtype).view(np.uint16))


@pytest.mark.parametrize(("code", "largest", "beyond"), [("F16", 65519.99, 65520), ("BF16", 3.39e38, 3.3962e38)])
def test_fits_ends_where_rounding_gives_infinity(code, largest, beyond):
    assert precision.fits(np.float32([largest, -largest]), code)
    for bad in (beyond, -beyond, np.nan, np.inf):
        assert not precision.fits(np.float32([0, bad]), code)
