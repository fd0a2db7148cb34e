"""Fourier restyling against NumPy's transform."""

import numpy as np
from PIL import Image

from trainers.data import restyle


def test_fda_swaps_the_low_amplitudes_and_keeps_every_phase():
    rng = np.random.default_rng(0)
    pixels, style = rng.random((40, 50, 3)), rng.integers(0, 99, (40, 50, 3), dtype=np.uint8)
    ours, theirs = (np.fft.fftshift(np.fft.fft2(each, axes=(0, 1)), (0, 1)) for each in (pixels, style / 255))
    ours[18:23, 23:28] *= np.abs(theirs / ours)[18:23, 23:28]
    expected = np.fft.ifft2(np.fft.ifftshift(ours, (0, 1)), axes=(0, 1)).real
    np.testing.assert_allclose(restyle.fourier_adapted(pixels, Image.fromarray(style), 0.05), expected, atol=1e-5)
