"""Random state dicts, and fine-tunes of them."""

import numpy as np
import torch

from tests.builders import papers

SHAPES = {"tall.weight": (40, 12), "wide.weight": (10, 36), "square.weight": (16, 16), "conv.weight": (8, 3, 3, 3)}


def weights(seed=0, shapes=None):
    generator = torch.Generator().manual_seed(seed)
    shapes = shapes or {**SHAPES, "tall.bias": (40,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def nudged(state, seed, amount=0.1, only=None):
    generator = torch.Generator().manual_seed(seed)

    def nudge(name, tensor):
        if not tensor.is_floating_point() or (only is not None and name not in only):
            return tensor.clone()
        return (tensor + amount * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)

    return {name: nudge(name, tensor) for name, tensor in state.items()}


def summed(source, target, tuned):
    return {name: target[name] + (tuned[name] - source[name]) for name in target}


def with_spectrum(rows, columns, spectrum, seed=0):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(length, len(spectrum))))[0] for length in (rows, columns))
    return torch.tensor(left * np.asarray(spectrum) @ right.T)


def tuned_as(kind, source):
    """A fine-tune that a residual of this kind holds without loss."""
    tuned = nudged(source, 5, only=["tall.bias"])
    for seed, (name, tensor) in enumerate(source.items()):
        if tensor.ndim > 1:
            matrix, rng = papers.matrix(tensor), np.random.default_rng(seed)
            if kind == "svft":
                u, _, v = papers.signed_svd(matrix)
                update = u @ papers.random_band(min(matrix.shape), seed) @ v.T
            else:
                rank = 2 if kind == "lora" else 50
                update = rng.normal(size=(len(matrix), rank)) @ rng.normal(size=(rank, matrix.shape[1])) / rank
            tuned[name] = tensor + 0.1 * torch.tensor(update).to(tensor.dtype).view(tensor.shape)
    return tuned


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}
