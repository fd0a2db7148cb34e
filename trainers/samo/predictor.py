"""Runs a source or SAMO detector for evaluation."""

from collections.abc import Sequence

import numpy as np
import torch

import weightsurgery as ws
from trainers.data.dataset import Picture, canonical_name
from trainers.data.images import decode
from trainers.evaluation.metrics import Detections
from trainers.evaluation.predictor import InferenceSettings, Predictor
from trainers.samo.files import as_input, load_network
from weightsurgery import SurgeryError


class SamoPredictor(Predictor):
    def __init__(self, checkpoint: ws.Model, settings: InferenceSettings) -> None:
        super().__init__(settings)
        self.network, self._settings = load_network(checkpoint, self.runtime.device), settings
        self._size, self._label = settings.image_size or self.network.architecture.image_size, checkpoint.label
        count = len(self.network.experts)
        if settings.expert is not None and settings.expert >= count:
            raise SurgeryError(
                f"{checkpoint.label} has {count} expert units, numbered from 0, so no expert {settings.expert}."
            )
        if settings.gate_margin is not None and (self.network.gate is None or settings.expert is not None):
            raise SurgeryError("--gate-margin needs a model with two or more experts, and no --expert.")
        self._asked: list[int | None] = []

    def class_names(self) -> list[str]:
        return list(self.network.architecture.classes)

    def set_prompt(self, phrases: Sequence[str]) -> list[str]:
        labels = {canonical_name(name): label for label, name in enumerate(self.class_names(), 1)}
        self._asked = [labels.get(canonical_name(phrase)) for phrase in phrases]
        return [phrase for phrase, label in zip(phrases, self._asked, strict=True) if label is None]

    def _input(self, picture: Picture) -> torch.Tensor:
        return as_input(decode(picture), self._size).to(self.runtime.device)

    def batch(self, pictures: Sequence[Picture]) -> list[Detections]:
        images, results = list(map(self._input, pictures)), []
        scale = np.array(
            [pictures[0].width / images[0].shape[2], pictures[0].height / images[0].shape[1]] * 2, np.float32
        )
        asked_labels = np.array([-1 if label is None else label for label in self._asked])
        for found in self.network(images, expert=self._settings.expert, margin=self._settings.gate_margin):
            boxes, scores, labels = (found[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
            rows, asked = np.nonzero(labels[:, None] == asked_labels)
            results.append(Detections(boxes[rows] * scale, scores[rows], asked))
        return results

    @torch.no_grad()
    def regions(self, picture: Picture) -> np.ndarray:
        if self.network.gate is None:
            raise SurgeryError(f"{self._label} has no gate, so it has no masks to draw.")
        image = self._input(picture)
        with self.runtime.autocast():
            masks = self.network.masks(*self.network.shared([image]), self._settings.gate_margin)[0]
        y, x = (
            (np.arange(own) * resized / own // 16).astype(int)
            for own, resized in zip((picture.height, picture.width), image.shape[1:], strict=True)
        )
        return np.asarray(masks.byte().argmax(0).cpu()[y][:, x])
