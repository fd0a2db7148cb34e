"""The student's view of an image. It moves nothing, so the teacher's boxes still fit."""

import numpy as np
import torch
from torchvision.transforms.v2 import functional


def strong(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Colour jitter, then at times grey, blur and up to three erased patches; (3, height, width) from 0 to 1."""
    if rng.random() < 0.8:
        for change in (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation):
            image = change(image, rng.uniform(0.6, 1.4))
    if rng.random() < 0.2:
        image = functional.rgb_to_grayscale(image, 3)
    _, height, width = image.shape
    if rng.random() < 0.5:
        sigma = rng.uniform(0.1, 2) * min(height, width) / 600
        image = functional.gaussian_blur(image, [2 * int(2 * sigma) + 3] * 2, [sigma] * 2)
    image = image.clone()
    for _ in range(rng.integers(4)):
        tall, wide = (int(side * rng.uniform(0.05, 0.2)) for side in (height, width))
        top, left = rng.integers(height - tall), rng.integers(width - wide)
        image[:, top : top + tall, left : left + wide] = torch.from_numpy(rng.random((3, tall, wide), np.float32))
    return image
