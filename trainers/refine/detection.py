"""Detectors: the teacher's confident boxes become the student's labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import weightsurgery as ws
from trainers.abra.settings import ClassSettings
from trainers.abra.task import DetectionTask
from trainers.data.dataset import Box, Dataset, canonical_name, phrases_for
from trainers.data.images import find_pictures
from trainers.detectors.features import FeatureCache
from trainers.detectors.predictor import PromptedPredictor
from trainers.evaluation.evaluate import open_predictor, with_recorded_classes
from trainers.evaluation.metrics import Detections, score
from trainers.evaluation.predictor import InferenceSettings, Predictor
from trainers.loop import Task
from trainers.refine.distiller import Distiller
from trainers.refine.lora import adaptable_layers
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime
from trainers.samo.predictor import SamoPredictor
from trainers.samo.source import SourceTask
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Files
from weightsurgery.toolkit.samo import is_samo


class DetectionDistiller(Distiller):
    agreement_means = "AP50 against the teacher's boxes"
    own_settings = ("classes", "threshold", "image_size")

    def __init__(self, samples: Path, settings: RefineSettings, runtime: Runtime, finetune: ws.Residual) -> None:
        super().__init__(samples, settings, runtime)
        self.samples, self._folder = find_pictures([samples]), samples
        running = InferenceSettings(
            device=settings.device, precision="bf16" if runtime.bf16 else "fp32", image_size=settings.image_size
        )
        self._classes, self._inference = with_recorded_classes(finetune, settings.classes, running)

    def run_teacher(self, teacher: ws.Model) -> None:
        predictor = open_predictor(teacher, self._inference)
        self._classes = self._classes or predictor.class_names()
        self._phrases = phrases_for(self._classes, self._inference.prompts)
        if not self._classes or predictor.set_prompt(self._phrases):
            raise SurgeryError(
                f"Name the classes to move with --class. They must be ones that {teacher.label} detects."
            )
        pairs = zip(self.samples, predictor.predict(self.samples), strict=True)
        pictures = [replace(picture, boxes=self._pseudo_labels(found)) for picture, found in pairs]
        self._data = Dataset(self._folder, {name: number for number, name in enumerate(self._classes, 1)}, pictures)
        if not self._data.box_counts():
            raise SurgeryError(
                f"The teacher finds nothing in {self._folder} at a score of {self.settings.threshold}. Lower "
                "--threshold."
            )

    def _pseudo_labels(self, found: Detections) -> tuple[Box, ...]:
        confident = found.scores >= self.settings.threshold
        boxes = zip(found.labels[confident].tolist(), found.corners[confident].tolist(), strict=True)
        return tuple(Box(self._classes[label], tuple(corners)) for label, corners in boxes)

    def load_student(self, student: ws.Model) -> None:
        # A Faster R-CNN's size is part of its architecture, which the output keeps. So it must learn at that size.
        running = self._inference.model_copy(update={"image_size": None}) if is_samo(student) else self._inference
        self._predictor: Predictor = open_predictor(student, running, FeatureCache())
        self._task: Task[Any]
        if isinstance(self._predictor, PromptedPredictor):
            detector, stem = self._predictor.detector, self._predictor.stem
            detector.set_prompt(self._phrases, learning=True)
            self.student, self._task = detector.model, DetectionTask(detector, stem, self._data, [], ClassSettings())
        elif isinstance(self._predictor, SamoPredictor):
            self.student = self._predictor.network.requires_grad_(False)
            if self.student.experts or self._predictor.set_prompt(self._phrases):
                raise SurgeryError(
                    f"{student.label} must be a plain detector with the classes {', '.join(self._classes)}."
                )
            own = {canonical_name(name): name for name in self._predictor.class_names()}
            names = {
                name: own[canonical_name(phrase)] for name, phrase in zip(self._classes, self._phrases, strict=True)
            }
            self._task = SourceTask(self.student, self._data.relabelled(names), self.runtime.device)

    def layers(self) -> list[str]:
        names = list(adaptable_layers(self.student))
        if isinstance(self._predictor, PromptedPredictor):
            return [name for name in names if self._predictor.detector.adapts(f"{name}.weight")]
        return names

    def head_parameters(self) -> list[torch.nn.Parameter]:
        return self._predictor.detector.head_parameters() if isinstance(self._predictor, PromptedPredictor) else []

    def head(self) -> dict[str, torch.Tensor]:
        return self._predictor.detector.trained_head_tensors() if isinstance(self._predictor, PromptedPredictor) else {}

    def side_files(self) -> Files | None:
        return self._predictor.detector.side_files() if isinstance(self._predictor, PromptedPredictor) else None

    def recorded(self) -> dict[str, Any]:
        """`ws eval` takes its default classes and prompts from here."""
        return {"classes": list(self._classes), "prompts": self._inference.prompts}

    def length(self, index: int) -> int:
        return int(self.samples[index].height > self.samples[index].width)

    def losses(self, indices: Sequence[int]) -> Mapping[str, torch.Tensor]:
        self.student.train(
            isinstance(self._predictor, SamoPredictor)
        )  # torchvision gives losses only in training mode.
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        return self._task.losses(self._task.load(list(indices), rng))

    def evaluate(self, indices: Sequence[int]) -> tuple[float, float]:
        self.student.eval()
        held = replace(self._data, pictures=[self._data.pictures[index] for index in indices])
        if not held.box_counts():
            raise SurgeryError("The teacher finds nothing in the held-out images. Add images, or lower --threshold.")
        result = score(held, self._predictor.predict(held.pictures))
        return result.mean("AP50") / 100, -result.mean("AP")
