"""Training a promptable detector on boxes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import ImageOps
from torchvision.ops import box_convert

from trainers.abra.settings import ExpertSettings
from trainers.data import restyle
from trainers.data.dataset import Dataset, Picture
from trainers.data.images import decode
from trainers.detectors.base import Detector
from trainers.detectors.criterion import Target
from trainers.detectors.features import CachedStem
from trainers.loop import Task, grouped_by_size


class Example(NamedTuple):
    key: str | None
    """Of its cached features. None for an augmented image."""
    pixels: torch.Tensor | None
    """None if its features are cached already."""
    target: Target


class DetectionTask(Task[list[Example]]):
    def __init__(
        self, detector: Detector, stem: CachedStem, data: Dataset, styles: Sequence[Picture], settings: ExpertSettings
    ) -> None:
        self._detector, self._stem, self._styles, self._settings = detector, stem, styles, settings
        self._pictures, self.count = data.pictures, len(data.pictures)
        self._indices = {name: index for index, name in enumerate(data.classes)}
        self._targets = [self._target(picture) for picture in data.pictures]

    def parameter_groups(self) -> list[tuple[list[torch.nn.Parameter], float]]:
        trained = {name: p for name, p in self._detector.model.named_parameters() if p.requires_grad}
        slow = {name for name in trained if self._detector.trains_slowly(name)}
        return [
            ([parameter for name, parameter in trained.items() if name not in slow], 1.0),
            ([parameter for name, parameter in trained.items() if name in slow], 0.1),
            (self._detector.head_parameters(), self._settings.head_lr / self._settings.lr),
        ]

    def order(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        """Batches of one orientation each: a portrait among landscapes nearly doubles a batch's padded area."""
        return grouped_by_size(rng, batch_size, [picture.height > picture.width for picture in self._pictures])

    def _target(self, picture: Picture) -> Target:
        boxes = picture.targets()
        size = torch.tensor([picture.width, picture.height] * 2)
        shares = torch.tensor([box.corners for box in boxes]).view(-1, 4) / size
        labels = torch.tensor([self._indices[box.label] for box in boxes], dtype=torch.long)
        return Target(labels, box_convert(shares, "xyxy", "cxcywh"))

    def load(self, indices: list[int], rng: np.random.Generator) -> list[Example]:
        return [self._example(index, rng) for index in indices]

    def _example(self, index: int, rng: np.random.Generator) -> Example:
        settings, picture, target = self._settings, self._pictures[index], self._targets[index]
        # Without augmentation an image keeps one style for the whole run, so that its features can be cached.
        chooser = rng if settings.augment else np.random.default_rng([settings.seed, index])
        style = self._styles[int(chooser.integers(len(self._styles)))] if self._styles else None
        key = None
        if not settings.augment:
            restyling = (self._stem.key(style), settings.fda_beta) if style else None
            key = self._stem.key(picture, restyling)
        if self._stem.has(key):
            return Example(key, None, target)
        image = decode(picture)
        if style:
            image = restyle.restyled(
                image, partial(restyle.fourier_adapted, style=decode(style), beta=settings.fda_beta)
            )
        if settings.augment and rng.random() < 0.5:
            image = ImageOps.mirror(image)
            target = Target(target.labels, torch.cat([1 - target.boxes[:, :1], target.boxes[:, 1:]], 1))
        zoom = rng.uniform(0.6, 1) if settings.augment else 1
        return Example(key, self._detector.pixels(image, zoom), target)

    def losses(self, batch: list[Example]) -> Mapping[str, torch.Tensor]:
        features = [self._stem.features(example.key, example.pixels) for example in batch]
        device = features[0][0].device
        return self._detector.losses(features, [Target(*(part.to(device) for part in each.target)) for each in batch])
