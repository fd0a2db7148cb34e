"""A checkpoint's tensors for a torch module to load."""

import torch

from weightsurgery.formats.checkpoint.reader import ModelLike, open_weights
from weightsurgery.tensors.arrays import unwrap


def state_dict(model: ModelLike) -> dict[str, torch.Tensor]:
    """The tensors under their stored names and dtypes. They are copies, which training may change."""
    return {
        name: unwrap(tensor.raw(0, tensor.size).reshape(tensor.shape).copy(), tensor.dtype, as_torch=True)
        for name, tensor in open_weights(model, "model").tensors.items()
    }
