"""The student's trainable residual: low-rank factors beside its linear layers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from weightsurgery.tensors.arrays import wrap
from weightsurgery.delta.update import LowRank


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that a hook can adapt, by their weights' names. Without any, the ungrouped convolutions."""
    unhookable = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    named = {f"{name}.weight": module for name, module in model.named_modules() if module not in unhookable}
    found = {name: m for name, m in named.items() if isinstance(m, nn.Linear) or type(m).__name__ == "Conv1D"}
    convolutions = {name: m for name, m in named.items() if isinstance(m, nn.Conv2d) and m.groups == 1}
    return found if len(found) > 4 else found | convolutions


class Lora:
    """Each layer's output gains 2·B·A·x, with B starting at zero."""

    def __init__(self, layers: dict[str, Any], rank: int) -> None:
        self._layers = layers
        self._factors: dict[str, tuple[nn.Parameter, nn.Parameter]] = {}
        for name, layer in layers.items():
            outputs, *inputs = layer.weight.shape[::-1] if _is_transposed(layer) else layer.weight.shape
            down = torch.empty(min(rank, outputs), *inputs, device=layer.weight.device)
            nn.init.kaiming_uniform_(down, a=5**0.5)
            self._factors[name] = nn.Parameter(down), nn.Parameter(down.new_zeros(outputs, len(down)))
            layer.register_forward_hook(
                lambda layer, given, output, name=name: self._added(name, layer, given[0], output)
            )

    def _added(self, name: str, layer: Any, inputs: Tensor, output: Tensor) -> Tensor:
        down, up = self._factors[name]
        if isinstance(layer, nn.Conv2d):
            return output.add(
                nn.functional.conv2d(layer._conv_forward(inputs, down, None), up[..., None, None]), alpha=2
            )
        return output.add(linear(linear(inputs, down), up), alpha=2)

    def parameters(self) -> Iterable[nn.Parameter]:
        return (factor for pair in self._factors.values() for factor in pair)

    def updates(self) -> dict[str, LowRank]:
        """By the weights' names in memory. Layers that did not move are left out."""
        found = {}
        for name, (down, up) in self._factors.items():
            layer, left, right = self._layers[name], 2 * up, down.flatten(1)
            left, right = (right.T, left.T) if _is_transposed(layer) else (left, right)
            if up.any():
                found[name] = LowRank(name, tuple(layer.weight.shape), wrap(left, name), wrap(right, name))
        return found


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"
