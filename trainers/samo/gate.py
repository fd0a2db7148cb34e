"""SAMO's gating network, the masks that it gives, and what it is trained towards."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from weightsurgery.toolkit.samo import Interval, gate_layers


class Gate(nn.ModuleDict):
    """A small U-Net on the shared features. It normalises by group, since batches here hold one or two images."""

    def __init__(self, channels: int, experts: int) -> None:
        layers = gate_layers(channels, experts).items()
        super().__init__(
            {
                name: nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
                for name, (outputs, inputs, kernel) in layers
            }
        )

    def _block(self, name: str, features: Tensor) -> Tensor:
        for step in "ab":
            features = functional.group_norm(self[f"{name}_{step}"](features), 8).relu()
        return features

    def forward(self, shared: Tensor, grid: tuple[int, int]) -> Tensor:
        """P, one sigmoid per expert, since background belongs to none; (images, experts, *grid)."""
        skips = [shared]
        for name in ("down1", "down2", "down3"):
            skips.append(self._block(name, functional.max_pool2d(skips[-1], 2, ceil_mode=True)))
        features = skips.pop()
        for name in ("up1", "up2"):
            skip = skips.pop()
            features = self._block(name, torch.cat([functional.interpolate(features, skip.shape[2:]), skip], 1))
        return functional.interpolate(self["classifier"](features).float(), grid, mode="bilinear").sigmoid()


def masks_from(probabilities: Tensor, margin: float) -> Tensor:
    """Eq. 2: a place goes to the last expert that beats every earlier one by the margin, so the masks partition it."""
    count = probabilities.shape[1]
    owner = torch.zeros_like(probabilities[:, 0], dtype=torch.long)
    for index in range(1, count):
        owner[probabilities[:, index] - probabilities[:, :index].amax(1) > margin] = index
    return functional.one_hot(owner, count).permute(0, 3, 1, 2).bool()


def gate_targets(boxes: Tensor, scores: Tensor, intervals: Sequence[Interval], grid: tuple[int, int]) -> Tensor:
    """Eq. 3: for each interval, the cells under a box with such a score and under none of an earlier interval."""
    y, x = ((torch.arange(length, device=boxes.device) + 0.5) * 16 for length in grid)
    # A box smaller than a cell still claims the cell that it lies in.
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=8)
    in_rows = (y - centre[:, 1:]).abs() <= half[:, 1:]
    in_columns = (x - centre[:, :1]).abs() <= half[:, :1]
    covers = in_rows[:, :, None] & in_columns[:, None]
    regions = torch.stack([covers[(scores >= low) & (scores < high)].any(0) for low, high in intervals])
    return regions & (regions.cumsum(0) == 1)


def dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """1 − 2 Σ p·t / (Σ p² + Σ t²) for each expert over the batch, averaged.

    Adding one keeps an empty target defined.
    """
    overlap = (probabilities * targets).sum((0, 2, 3))
    total = (probabilities**2 + targets).sum((0, 2, 3))
    return (1 - (2 * overlap + 1) / (total + 1)).mean()
