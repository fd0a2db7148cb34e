"""Faster R-CNN in its C4 form, from torchvision's parts, with or without expert units."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign, box_iou

from trainers.samo.gate import Gate, masks_from
from weightsurgery.toolkit.samo import STAGES, Architecture

Boxes = dict[str, Tensor]
LONGEST = 5 / 3
"""The long side's limit, as a multiple of the short side."""


def classifier(backbone: str) -> Any:
    """The ImageNet network, without weights."""
    return torchvision.models.get_model(backbone, **({} if backbone == "vgg16" else {"norm_layer": FrozenBatchNorm2d}))


def _parts(network: Any) -> tuple[list[nn.Module], nn.Module, int, int]:
    """The four stages, the box head, and the widths that they put out."""
    if isinstance(network, torchvision.models.VGG):
        stages = [nn.Sequential(*network.features[start:stop]) for start, stop in ((0, 9), (9, 16), (16, 23), (23, 30))]
        return [*stages], nn.Sequential(nn.Flatten(), *network.classifier[:6]), 512, 4096
    stem = nn.Sequential(network.conv1, network.bn1, network.relu, network.maxpool)
    head = nn.Sequential(network.layer4, network.avgpool, nn.Flatten())
    return (
        [stem, network.layer1, network.layer2, network.layer3],
        head,
        network.fc.in_features // 2,
        network.fc.in_features,
    )


def plain_detector(architecture: Architecture, network: Any = None) -> Any:
    """torchvision's own FasterRCNN, which loads a plain checkpoint strictly."""
    stages, head, channels, width = _parts(network or classifier(architecture.backbone))
    backbone: Any = nn.Sequential(OrderedDict(zip(STAGES, stages, strict=True)))
    backbone.out_channels, rois = channels, architecture.rois
    return FasterRCNN(
        backbone,
        min_size=architecture.image_size,
        max_size=round(LONGEST * architecture.image_size),
        rpn_anchor_generator=AnchorGenerator((architecture.anchors,), ((0.5, 1.0, 2.0),)),
        rpn_pre_nms_top_n_train=min(6000, 24 * rois),
        rpn_pre_nms_top_n_test=min(3000, 24 * rois),
        rpn_post_nms_top_n_train=min(2000, 4 * rois),
        rpn_post_nms_top_n_test=min(300, 2 * rois),
        box_roi_pool=MultiScaleRoIAlign(["0"], architecture.roi_size, 2),
        box_head=head,
        box_predictor=FastRCNNPredictor(width, len(architecture.classes) + 1),
        box_batch_size_per_image=rois,
        # torchvision's 0.05 and 100 would cut off the lowest interval of confidence.
        box_score_thresh=0.01,
        box_detections_per_img=300,
    )


def _in_float32(_: nn.Module, __: Any, outputs: Any) -> Any:
    """torchvision decodes boxes in the dtype of the heads' outputs, and bfloat16 would move them by pixels."""
    return tuple(
        [each.float() for each in output] if isinstance(output, list) else output.float() for output in outputs
    )


class Network(nn.Module):
    """The detector's forward pass in steps, so that training can share their results.

    Its state dict is the checkpoint.
    """

    def __init__(self, architecture: Architecture, network: Any = None) -> None:
        super().__init__()
        self.architecture, units, detector = architecture, architecture.units, plain_detector(architecture, network)
        cut = STAGES.index(units.split) if units else len(STAGES)
        self.backbone = detector.backbone[:cut]
        self.experts = nn.ModuleList()
        self.gate: Gate | None = None
        if units:
            self.experts.extend(copy.deepcopy(detector.backbone[cut:]) for _ in range(units.count))
        if units and units.count > 1:
            first = next(layer for layer in self.experts.modules() if isinstance(layer, nn.Conv2d))
            self.gate = Gate(first.in_channels, units.count)
        self.transform, self.rpn, self.roi_heads = detector.transform, detector.rpn, detector.roi_heads
        for head in (self.rpn.head, self.roi_heads.box_predictor):
            head.register_forward_hook(_in_float32)
        self.roi_heads.box_head.register_forward_pre_hook(
            lambda _, given: given[0].contiguous(memory_format=torch.channels_last)
        )

    def shared(self, images: Sequence[Tensor]) -> tuple[ImageList, Tensor]:
        """The normalised batch and its shared features. Padding to a multiple of 32 keeps the anchors' stride."""
        # Images come resized already, with Pillow's antialiasing. The transform's `forward` would resize them again.
        padded = self.transform.batch_images([self.transform.normalize(image) for image in images])
        batch = ImageList(padded, [(image.shape[1], image.shape[2]) for image in images])
        return batch, self.backbone(batch.tensors.contiguous(memory_format=torch.channels_last))

    def masks(self, batch: ImageList, shared: Tensor, margin: float | None = None) -> Tensor:
        """Which expert has each place of the experts' output; (images, experts, height, width)."""
        assert self.gate is not None and self.architecture.units is not None
        return masks_from(
            self.gate(shared, grid_of(batch)), self.architecture.units.margin if margin is None else margin
        )

    def features(
        self, batch: ImageList, shared: Tensor, *, expert: int | None = None, margin: float | None = None
    ) -> Tensor:
        """One expert's features, or all of theirs fused by the gate (eq. 1). An expert with no region is not run."""
        if not self.experts:
            return shared
        if expert is not None or self.gate is None:
            return self.experts[expert or 0](shared)  # type: ignore[no-any-return]
        masks = self.masks(batch, shared, margin)
        used = masks.flatten(2).any(2).any(0).nonzero().flatten().tolist()
        return torch.stack([self.experts[index](shared) * masks[:, index, None] for index in used]).sum(0)

    def losses(self, batch: ImageList, features: Tensor, targets: Sequence[Boxes]) -> dict[str, Tensor]:
        """A target may list `uncertain` boxes. Proposals on those are taught neither as objects nor as background."""
        levels = {"0": features.float()}
        proposals, first = self.rpn(batch, levels, targets)
        proposals = [_certain(own, target) for own, target in zip(proposals, targets, strict=True)]
        _, second = self.roi_heads(levels, proposals, batch.image_sizes, targets)
        return {**first, **second}

    def detections(self, batch: ImageList, features: Tensor) -> list[Boxes]:
        levels = {"0": features.float()}
        return self.roi_heads(levels, self.rpn(batch, levels)[0], batch.image_sizes)[0]  # type: ignore[no-any-return]

    def forward(
        self, images: Sequence[Tensor], *, expert: int | None = None, margin: float | None = None
    ) -> list[Boxes]:
        batch, shared = self.shared(images)
        return self.detections(batch, self.features(batch, shared, expert=expert, margin=margin))


def _certain(proposals: Tensor, target: Boxes) -> Tensor:
    """The proposals, less those that lie on an uncertain box and on no labelled one."""
    if not len(target.get("uncertain", ())):
        return proposals
    labelled, uncertain = (box_iou(proposals, target[key]).amax(1) >= 0.5 for key in ("boxes", "uncertain"))
    return proposals[labelled | ~uncertain]


def grid_of(batch: ImageList) -> tuple[int, int]:
    """The height and width of the experts' output."""
    return batch.tensors.shape[2] // 16, batch.tensors.shape[3] // 16
