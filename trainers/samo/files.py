"""Networks to and from their checkpoints, and images to their input."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import weightsurgery as ws
from trainers.data.images import resized_size
from trainers.samo.network import LONGEST, Network, classifier
from weightsurgery import SurgeryError
from weightsurgery.nn import state_dict
from weightsurgery.toolkit import Destination, Document
from weightsurgery.toolkit.samo import architecture_of, save_detector

IMAGENET = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k", "vgg16": "timm/vgg16.tv_in1k"}
# timm holds VGG's first two fully connected layers as convolutions.
_VGG_NAMES = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}


def _load_weights(module: torch.nn.Module, state: Mapping[str, torch.Tensor], label: str) -> None:
    try:
        module.load_state_dict(
            {name: t.float() if t.is_floating_point() else t for name, t in state.items()}, assign=True
        )
    except RuntimeError as error:
        raise SurgeryError(f"{label} does not fit the network: {' '.join(str(error).split())[:400]}") from None


def imagenet_network(backbone: str, weights: ws.Model) -> Any:
    """torchvision's classifier of this name, with weights as timm or torchvision stores them."""
    state = {}
    for name, tensor in state_dict(weights).items():
        module, _, leaf = name.rpartition(".")
        state[f"{_VGG_NAMES.get(module, module)}.{leaf}"] = (
            tensor.flatten(1) if module in _VGG_NAMES and tensor.ndim > 2 else tensor
        )
    with torch.device("meta"):
        network = classifier(backbone)
    _load_weights(network, state, weights.label)
    return network


def load_network(checkpoint: ws.Model, device: torch.device) -> Network:
    with torch.device("meta"):
        network = Network(architecture_of(checkpoint))
    _load_weights(network, state_dict(checkpoint), checkpoint.label)
    anchors = network.rpn.anchor_generator  # Its cell anchors are neither parameters nor buffers.
    anchors.cell_anchors = [anchors.generate_anchors(anchors.sizes[0], anchors.aspect_ratios[0])]
    return to_device(network, device).eval()


def to_device(network: Network, device: torch.device) -> Network:
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def save_network(network: Network, made: Document, path: Path, *, force: bool) -> None:
    save_detector(network.state_dict(), network.architecture, made, Destination(path, force=force))


def as_input(image: Image.Image, size: int) -> torch.Tensor:
    """(3, height, width) from 0 to 1, with this short side."""
    resized = image.resize(resized_size(*image.size, size, round(LONGEST * size)), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255


def mirrored(boxes: torch.Tensor, width: int) -> torch.Tensor:
    """The boxes in a horizontally flipped image of this width."""
    return torch.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], 1)
