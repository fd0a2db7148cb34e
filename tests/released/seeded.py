"""Pseudo-random tensors that have the same bits on every machine and with every version of NumPy."""

import zlib
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import torch


def noise(key, shape):
    """Uniform float64 values in [−1, 1), decided by the text `key`."""
    # NumPy promises never to change RandomState's stream, and uniform draws need no function of the C library.
    generator = np.random.RandomState(zlib.crc32(key.encode()))
    return torch.as_tensor(2 * generator.random_sample(shape) - 1)


def weights(seed, shapes):
    """A float32 tensor for each name in `shapes`."""
    return {name: noise(f"{seed} {name}", shape).float() for name, shape in shapes.items()}


def trained(model, seed, amount=0.1, only="*"):
    """The model with noise added to the floats whose names fit the glob `only`. Integers count up."""
    tensors = dict(model.tensors)
    for name, tensor in model.tensors.items():
        if not fnmatchcase(name, only):
            continue
        if tensor.is_floating_point():
            tensors[name] = (tensor.double() + amount * noise(f"{seed} {name}", tensor.shape)).to(tensor.dtype)
        else:
            tensors[name] = tensor + len(seed)
    return replace(model, tensors=tensors)
