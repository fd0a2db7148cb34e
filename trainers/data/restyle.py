"""Synthetic fog and night, and Fourier restyling. Images are (height, width, 3) floats from 0 to 1."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy import fft, ndimage

Pixels = np.ndarray


def restyled(image: Image.Image, change: Callable[[Pixels], Pixels]) -> Image.Image:
    pixels = change(np.asarray(image, np.float32) / 255)
    return Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8))


def fog(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    """Koschmieder's law, I·t + A·(1 − t) with t = exp(−β·depth), then the blur and grain of a camera in fog.

    With no depth map, the top of the image counts as far, and patches of thicker and thinner fog lie over that.
    """
    height, width, _ = pixels.shape
    patches = np.asarray(Image.fromarray(rng.normal(size=(4, 6)).astype(np.float32)).resize((width, height)))
    depth = np.linspace(1, 0.55, height)[:, None] * (1 + 0.12 * patches)
    transmission = np.exp(-3 * strength * depth)[..., None]
    blur = strength * max(height, width) / 500
    hazy = ndimage.gaussian_filter(pixels, (blur, blur, 0)) * transmission + rng.uniform(0.7, 0.85) * (1 - transmission)
    return np.asarray(hazy + rng.normal(0, 0.02 * strength, pixels.shape))


def night(pixels: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    """Less light, bluer, in a sensor with shot and read noise; at strength 1 a hundredth of the light arrives."""
    tint = 1 + min(strength, 1) * np.array([-0.2, -0.05, 0.2])
    light = pixels**2.2 * tint * 0.01**strength * rng.uniform(0.8, 1.25)
    noisy = light + rng.normal(size=pixels.shape) * np.sqrt(strength * (2e-4 * light + 2e-7))
    return np.asarray(noisy.clip(0) ** (1 / 2.2))


def fourier_adapted(pixels: Pixels, style: Image.Image, beta: float) -> Pixels:
    """FDA: the image's phases with the style's amplitudes, at frequencies within `beta` of the short side."""
    height, width, _ = pixels.shape
    ours = fft.rfft2(pixels, axes=(0, 1))
    theirs = fft.rfft2(np.asarray(style.resize((width, height)), np.float32) / 255, axes=(0, 1))
    reach = int(beta * min(height, width))
    low = np.ix_(np.arange(-reach, reach + 1), np.arange(reach + 1))
    ours[low] = np.abs(theirs[low]) * np.exp(1j * np.angle(ours[low]))
    return np.asarray(fft.irfft2(ours, (height, width), axes=(0, 1)))
