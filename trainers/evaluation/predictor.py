"""What evaluation needs of any of the project's detectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import Field

from trainers.config import DeviceSettings
from trainers.data.dataset import Picture
from trainers.evaluation.metrics import Detections
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.toolkit import progress_bar


class InferenceSettings(DeviceSettings, frozen=True):
    image_size: int | None = Field(default=None, ge=16)
    prompts: dict[str, str] = Field(default_factory=dict)
    cache: Path | None = None
    expert: int | None = Field(default=None, ge=0)
    gate_margin: float | None = None


class Predictor(ABC):
    def __init__(self, settings: InferenceSettings) -> None:
        self.runtime = Runtime(settings)

    @abstractmethod
    def class_names(self) -> list[str]:
        """The classes that it has names for. An open vocabulary has none."""

    @abstractmethod
    def set_prompt(self, phrases: Sequence[str]) -> list[str]:
        """Set what to look for. Returns the phrases that it cannot detect."""

    @abstractmethod
    def batch(self, pictures: Sequence[Picture]) -> list[Detections]:
        """The detections for pictures of one size."""

    def regions(self, picture: Picture) -> np.ndarray:
        """The expert that a gate gives each pixel to."""
        raise SurgeryError("Only a SAMO detector has masks to draw.")

    @torch.no_grad()
    def predict(self, pictures: Sequence[Picture]) -> list[Detections]:
        """The detections for each picture, in its own pixels."""
        # Only images of one size share a batch: padding would make an image's result depend on its neighbours.
        sizes: dict[tuple[int, int], list[int]] = {}
        for index, picture in enumerate(pictures):
            sizes.setdefault((picture.width, picture.height), []).append(index)
        most = 4 if self.runtime.device.type == "cpu" else 8
        batches = [indices[at : at + most] for indices in sizes.values() for at in range(0, len(indices), most)]
        found: dict[int, Detections] = {}
        with progress_bar(len(pictures), self.runtime.progress, "image") as advance, self.runtime.autocast():
            for batch in batches:
                found |= dict(zip(batch, self.batch([pictures[index] for index in batch]), strict=True))
                advance(len(batch))
        return [found[index] for index in range(len(pictures))]
