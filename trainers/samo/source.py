"""Stage 1: the base detector, trained on the source's labels."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field

import weightsurgery as ws
from trainers.config import TrainingSettings
from trainers.data.dataset import Dataset
from trainers.data.images import decode
from trainers.data.open import DataLike, open_dataset
from trainers.loop import RUNTIME_ONLY_SETTINGS, Run, Task
from trainers.result import TrainingResult
from trainers.runtime import Runtime
from trainers.samo.files import IMAGENET, as_input, imagenet_network, mirrored, save_network, to_device
from trainers.samo.network import Boxes, Network
from weightsurgery import SurgeryError
from weightsurgery.toolkit import PathLike, model_destination, record
from weightsurgery.toolkit.samo import Architecture

Examples = list[tuple[torch.Tensor, Boxes]]


class SourceSettings(TrainingSettings, frozen=True):
    backbone: Literal["resnet18", "resnet50", "vgg16"] = "resnet50"
    weights: str | None = None
    """The backbone's ImageNet weights: a checkpoint or Hub id, or `none`. By default timm's."""
    image_size: int = Field(default=600, ge=32)
    rois: int = Field(default=256, ge=4)
    roi_size: int | None = Field(default=None, ge=2)
    """The side that each RoI is pooled to: 14 for a ResNet and 7 for VGG."""
    anchors: tuple[int, ...] | None = None
    """Their sides in pixels. By default 32 to 512 at an image size of 600, in proportion at others."""
    split: str | None = None
    lr_drops: tuple[int, ...] = (8,)
    warmup_steps: int = Field(default=100, ge=0)
    weight_decay: float = Field(default=1e-4, ge=0)
    clip: float | None = Field(default=10, gt=0)


class SourceTask(Task[Examples]):
    optimiser = torch.optim.Adam

    def __init__(self, network: Network, data: Dataset, device: torch.device) -> None:
        self._network, self._pictures, self._device, self.count = network, data.pictures, device, len(data.pictures)
        self._labels = {name: index for index, name in enumerate(network.architecture.classes, 1)}

    def parameter_groups(self) -> list[tuple[list[torch.nn.Parameter], float]]:
        return [(list(self._network.parameters()), 1.0)]

    def load(self, indices: list[int], rng: np.random.Generator) -> Examples:
        examples = []
        for picture in (self._pictures[index] for index in indices):
            image, targets = as_input(decode(picture), self._network.architecture.image_size), picture.targets()
            scale = torch.tensor([image.shape[2] / picture.width, image.shape[1] / picture.height] * 2)
            boxes = torch.tensor([box.corners for box in targets]).view(-1, 4) * scale
            if rng.random() < 0.5:
                image, boxes = image.flip(2), mirrored(boxes, image.shape[2])
            labels = torch.tensor([self._labels[box.label] for box in targets], dtype=torch.long)
            examples.append((image, {"boxes": boxes, "labels": labels}))
        return examples

    def losses(self, batch: Examples) -> Mapping[str, torch.Tensor]:
        images, features = self._network.shared([image.to(self._device) for image, _ in batch])
        return self._network.losses(
            images, features, [{k: v.to(self._device) for k, v in boxes.items()} for _, boxes in batch]
        )


def train_source(
    *,
    data: DataLike,
    out: PathLike,
    classes: Sequence[str] = (),
    config: PathLike | None = None,
    force: bool = False,
    **flags: Any,
) -> TrainingResult:
    """Train Faster R-CNN on `classes`, by default all that have boxes. `flags` are `SourceSettings`."""
    settings = SourceSettings.resolve(config, **flags)
    if settings.backbone == "vgg16" and settings.roi_size not in (None, 7):
        raise SurgeryError("VGG's box head takes RoIs of side 7. Leave roi_size out.")
    dataset = open_dataset(data, settings.split)
    names = dataset.find(classes) or [name for name in dataset.classes if dataset.box_counts()[name]]
    dataset = dataset.relabelled({name: name for name in names})
    dataset.with_targets()  # Refuses data without a box. Images without one stay in, as background.
    weights = None
    if settings.weights != "none":
        weights = ws.open_model(settings.weights or IMAGENET[settings.backbone])
    model_destination(out, [dataset.path, *(weights.paths if weights else ())], force=force)
    architecture = Architecture(
        settings.backbone,
        tuple(names),
        settings.image_size,
        settings.rois,
        settings.roi_size or (7 if settings.backbone == "vgg16" else 14),
        settings.anchors or tuple(round(side * settings.image_size / 600) for side in (32, 64, 128, 256, 512)),
    )
    runtime = Runtime(settings)
    torch.manual_seed(settings.seed)
    pretrained = imagenet_network(settings.backbone, weights) if weights else None
    network = to_device(Network(architecture, pretrained), runtime.device).train()
    inputs = {"data": dataset.identity}
    if weights:
        inputs["backbone"] = weights.identity
    run = Run(Path(out), settings, runtime, inputs, force=force)
    options = settings.model_dump(mode="json", exclude={*RUNTIME_ONLY_SETTINGS, "weights"})
    write = partial(save_network, network, record("train source", options, inputs), force=force)
    run.try_writing([], write)
    trained = run.train(SourceTask(network, dataset, runtime.device))
    run.finish(write)
    return TrainingResult(Path(out), trained, {"classes": names, "images": len(dataset.pictures)})
