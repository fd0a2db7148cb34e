"""The set-prediction loss of DETR and its descendants, for all decoder layers at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, generalized_box_iou_loss


class Target(NamedTuple):
    labels: Tensor
    """Indices into the prompt."""
    boxes: Tensor
    """Centre and size, as shares of the image without any padding."""


def corners(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "cxcywh", "xyxy")  # type: ignore[no-any-return]


def set_losses(
    boxes: Tensor,
    class_cost: Tensor,
    class_loss: Callable[[Tensor, int], Tensor],
    targets: Sequence[Target],
    config: Any,
) -> dict[str, Tensor]:
    """Match each layer's queries to the targets, and sum the layers' losses.

    `boxes` is (layers, batch, queries, 4) and `class_cost` (layers, batch, queries, classes). `class_loss` gets
    each query's class, −1 for none, and the number of targets.
    """
    layers, _, queries, _ = boxes.shape
    assigned, wanted = torch.full(boxes.shape[:3], -1, device=boxes.device), torch.zeros_like(boxes)
    with torch.no_grad():
        for image, target in enumerate(targets):
            found = boxes[:, image].flatten(0, 1)
            cost = config.class_cost * class_cost[:, image].flatten(0, 1)[:, target.labels]
            cost += config.bbox_cost * torch.cdist(found, target.boxes, p=1)
            cost -= config.giou_cost * generalized_box_iou(corners(found), corners(target.boxes))
            by_layer = cost.nan_to_num(1e6, 1e6, 1e6).view(layers, queries, len(target.labels)).cpu()
            for layer, costs in enumerate(by_layer):
                query, box = linear_sum_assignment(costs)
                assigned[layer, image, query], wanted[layer, image, query] = target.labels[box], target.boxes[box]
    count = max(1, sum(len(target.labels) for target in targets))
    found, wanted = boxes[assigned >= 0], wanted[assigned >= 0]
    giou = generalized_box_iou_loss(corners(found), corners(wanted), "sum", 1e-12)
    return {
        "class": class_loss(assigned, count),
        "box": config.bbox_loss_coefficient * (found - wanted).abs().sum() / count,
        "giou": config.giou_loss_coefficient * giou / count,
    }
