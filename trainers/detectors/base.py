"""What the trainers and the evaluation need of a promptable detector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

import weightsurgery as ws
from trainers.data.images import resized_size
from trainers.detectors.criterion import Target
from trainers.models import build
from weightsurgery.toolkit import Document, documents, json_side_file

Features = list[Tensor]
"""One image's maps from the stem, each (channels, height, width)."""
_IMAGE_PROCESSOR = "preprocessor_config.json"
_JOINT_PROCESSOR = "processor_config.json"


class Detector(ABC):
    """A detector that finds what its prompt names. It runs as a `stem`, which can be cached, and then the rest.

    The model stays in evaluation mode, also while it trains: ABRA's recipe has no dropout.
    """

    model_types: ClassVar[tuple[str, ...]]
    """The values of `model_type` in config.json that this class runs."""
    adapted: ClassVar[tuple[str, ...]]
    """Globs for the modules that experts train."""
    slow: ClassVar[tuple[str, ...]] = ("*.sampling_offsets.*", "*.reference_points*", "*backbone.*")
    """Globs for the parameters that train at a tenth of the rate."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Globs for parameters that no output depends on, and that a checkpoint may therefore lack."""

    def __init__(self, model: Any, checkpoint: ws.Model, image_size: int | None) -> None:
        self.model, self.checkpoint = model.eval().requires_grad_(False), checkpoint
        nested = json_side_file(checkpoint, _JOINT_PROCESSOR).get("image_processor")
        self._processor = nested or json_side_file(checkpoint, _IMAGE_PROCESSOR)
        self.short, self.long = _sides(self._processor)
        self._resized = False
        if image_size and image_size != self.short:
            self.short, self.long = image_size, round(image_size * max(self.long / self.short, 4 / 3))
            self._resized = True
        self._mean = torch.tensor(self._processor.get("image_mean", (0.485, 0.456, 0.406)))[:, None, None]
        self._std = torch.tensor(self._processor.get("image_std", (0.229, 0.224, 0.225)))[:, None, None]

    @classmethod
    def build_model(cls, checkpoint: ws.Model) -> Any:
        """The torch model with the checkpoint's weights. By default, one that `AutoModelForObjectDetection` knows."""
        return build(checkpoint, transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING)

    def adapts(self, name: str) -> bool:
        """Whether experts train the parameter of this name."""
        return any(fnmatchcase(name, glob) for glob in self.adapted)

    def uses(self, name: str) -> bool:
        """Whether the outputs depend on the parameter of this name."""
        return not any(fnmatchcase(name, glob) for glob in self.unused)

    def trains_slowly(self, name: str) -> bool:
        """Whether the parameter of this name trains at a tenth of the rate."""
        return any(fnmatchcase(name, glob) for glob in self.slow)

    @property
    def preprocessing(self) -> tuple[object, ...]:
        """All that `pixels` depends on."""
        return self.short, self.long, self._mean.tolist(), self._std.tolist()

    def pixels(self, image: Image.Image, zoom: float = 1.0) -> Tensor:
        """(3, height, width), resized and normalised."""
        size = resized_size(*image.size, round(self.short * zoom), round(self.long * zoom))
        values = torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR))).permute(2, 0, 1)
        return (values / 255 - self._mean) / self._std

    def side_files(self) -> dict[str, bytes]:
        """The checkpoint's side files, with what training settled: evaluation then uses the same image size."""
        files = dict(self.checkpoint.files)
        if self._resized:
            settings = self._processor | {"size": {"shortest_edge": self.short, "longest_edge": self.long}}
            whole = json_side_file(self.checkpoint, _JOINT_PROCESSOR)
            if "image_processor" in whole:
                files[_JOINT_PROCESSOR] = documents.readable(whole | {"image_processor": settings})
            else:
                files[_IMAGE_PROCESSOR] = documents.edited(files.get(_IMAGE_PROCESSOR, b"{}"), settings)
        return files

    @abstractmethod
    def stem_modules(self) -> list[torch.nn.Module]:
        """The modules behind `stem`. While they are frozen, its results can be cached."""

    @abstractmethod
    def stem(self, pixels: Tensor) -> Features:
        """The feature maps of one image. It goes through alone, so that they do not depend on the rest of a batch."""

    @abstractmethod
    def set_prompt(self, phrases: Sequence[str], *, learning: bool = False) -> list[str]:
        """Set one phrase for each class, and return those it cannot detect. With `learning`, make room for them."""

    def class_names(self) -> list[str]:
        """The classes that it has names for. An open vocabulary has none."""
        return []

    def head_parameters(self) -> list[torch.nn.Parameter]:
        """The parameters that new classes need, outside the adapted modules."""
        return []

    def trained_head_tensors(self) -> dict[str, Tensor]:
        """The tensors that `head_parameters` change, with their trained values."""
        return {}

    @abstractmethod
    def losses(self, batch: Sequence[Features], targets: Sequence[Target]) -> dict[str, Tensor]:
        """The terms of the training loss, by name."""

    @abstractmethod
    def scores(self, batch: Sequence[Features]) -> tuple[Tensor, Tensor]:
        """Each query's score for each phrase, and its box as in `Target`; (batch, queries, phrases or 4)."""


def _sides(processor: Document) -> tuple[int, int]:
    """The short side that an image processor resizes to, and its limit on the long side."""
    size = processor.get("size") or {}
    if not isinstance(size, dict):  # Older configs give a number.
        size = {"shortest_edge": size, "longest_edge": processor.get("max_size")}
    short = size.get("shortest_edge") or size.get("height") or 800
    return short, size.get("longest_edge") or round(short * 1333 / 800)


def padded(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """(batch, channels, height, width) in float32, and the mask of real positions."""
    height, width = (max(each.shape[axis] for each in maps) for axis in (1, 2))
    batch = maps[0].new_zeros((len(maps), len(maps[0]), height, width), dtype=torch.float32)
    mask = batch.new_zeros((len(maps), height, width), dtype=torch.bool)
    for index, each in enumerate(maps):
        batch[index, :, : each.shape[1], : each.shape[2]] = each
        mask[index, : each.shape[1], : each.shape[2]] = True
    return batch, mask
