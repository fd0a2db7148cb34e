"""Runs a promptable detector for evaluation."""

from collections.abc import Sequence

import torch

import weightsurgery as ws
from trainers.data.dataset import Picture
from trainers.data.images import decode
from trainers.detectors.criterion import corners
from trainers.detectors.features import CachedStem, FeatureCache
from trainers.detectors.registry import open_detector
from trainers.evaluation.metrics import Detections
from trainers.evaluation.predictor import InferenceSettings, Predictor
from weightsurgery import SurgeryError

_MOST_DETECTIONS = 300


class PromptedPredictor(Predictor):
    def __init__(self, checkpoint: ws.Model, settings: InferenceSettings, cache: FeatureCache | None) -> None:
        super().__init__(settings)
        if settings.expert is not None or settings.gate_margin is not None:
            raise SurgeryError(
                f"{checkpoint.label} is not a SAMO detector, so --expert and --gate-margin do not apply."
            )
        self.detector = open_detector(checkpoint, self.runtime.device, settings.image_size)
        if cache is None and settings.cache:
            cache = FeatureCache(settings.cache)
        self.stem = CachedStem(self.detector, self.runtime, cache)

    def class_names(self) -> list[str]:
        return self.detector.class_names()

    def set_prompt(self, phrases: Sequence[str]) -> list[str]:
        return self.detector.set_prompt(phrases)

    def batch(self, pictures: Sequence[Picture]) -> list[Detections]:
        scores, boxes = self.detector.scores(list(map(self._features, pictures)))
        size, found = torch.tensor([pictures[0].width, pictures[0].height] * 2), []
        for own, places in zip(scores.cpu(), boxes.cpu(), strict=True):
            best = own.flatten().topk(min(_MOST_DETECTIONS, int(own.count_nonzero())))
            pixels = corners(places[best.indices // own.shape[1]]).clamp(0, 1) * size
            found.append(Detections(pixels.numpy(), best.values.numpy(), (best.indices % own.shape[1]).numpy()))
        return found

    def _features(self, picture: Picture) -> list[torch.Tensor]:
        key = self.stem.key(picture)
        return self.stem.features(key, None if self.stem.has(key) else self.detector.pixels(decode(picture)))
