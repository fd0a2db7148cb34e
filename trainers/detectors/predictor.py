"""Runs a promptable detector for evaluation."""

from collections.abc import Sequence

import torch

import weightsurgery as ws
from trainers.data.dataset import Picture
from trainers.data.images import decode
from trainers.detectors.criterion import corners
from trainers.detectors.features import FeatureCache, Stem
from trainers.detectors.registry import open_detector
from trainers.evaluation.metrics import Found
from trainers.evaluation.predictor import Inference, Predictor
from weightsurgery import SurgeryError

_MOST_DETECTIONS = 300


class PromptedPredictor(Predictor):
    def __init__(self, checkpoint: ws.Model, settings: Inference, cache: FeatureCache | None) -> None:
        super().__init__(settings)
        if settings.expert is not None or settings.gate_margin is not None:
            raise SurgeryError(
                f"{checkpoint.label} is not a SAMO detector, so --expert and --gate-margin do not apply."
            )
        self.detector = open_detector(checkpoint, self.runtime.device, settings.image_size)
        self.stem = Stem(
            self.detector, self.runtime, cache or (FeatureCache(settings.cache) if settings.cache else None)
        )

    def known(self) -> list[str]:
        return self.detector.known()

    def ask(self, phrases: Sequence[str]) -> list[str]:
        return self.detector.ask(phrases)

    def batch(self, pictures: Sequence[Picture]) -> list[Found]:
        scores, boxes = self.detector.scores(list(map(self._features, pictures)))
        size, found = torch.tensor([pictures[0].width, pictures[0].height] * 2), []
        for own, places in zip(scores.cpu(), boxes.cpu(), strict=True):
            best = own.flatten().topk(min(_MOST_DETECTIONS, int(own.count_nonzero())))
            pixels = corners(places[best.indices // own.shape[1]]).clamp(0, 1) * size
            found.append(Found(pixels.numpy(), best.values.numpy(), (best.indices % own.shape[1]).numpy()))
        return found

    def _features(self, picture: Picture) -> list[torch.Tensor]:
        key = self.stem.key(picture)
        return self.stem.features(key, None if self.stem.has(key) else self.detector.pixels(decode(picture)))
