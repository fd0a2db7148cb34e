"""Stage 2: adapts a base detector to a folder of unlabelled images."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torchvision.models.detection.image_list import ImageList

import weightsurgery as ws
from trainers.config import TrainingSettings
from trainers.data.dataset import Dataset, Picture
from trainers.data.images import decode, find_pictures
from trainers.loop import RUNTIME_ONLY_SETTINGS, Run, Task
from trainers.result import TrainingResult
from trainers.runtime import Runtime
from trainers.samo.augment import strong
from trainers.samo.files import as_input, load_network, mirrored, save_network
from trainers.samo.gate import dice_loss, gate_targets
from trainers.samo.network import Boxes, Network, grid_of
from weightsurgery import SurgeryError
from weightsurgery.toolkit import ModelLike, PathLike, model_destination, record
from weightsurgery.toolkit.samo import Interval, Units, architecture_of, expanded

_FEW_PSEUDO_LABELS = 0.5
"""Per image. An expert with fewer gets a note."""


class SamoSettings(TrainingSettings, frozen=True):
    experts: int = Field(default=2, ge=1)
    split_at: Literal["layer1", "layer2", "layer3"] = "layer2"
    intervals: tuple[Interval, ...] | None = None
    scores: tuple[float, ...] | None = None
    """The lowest score of a pseudo-label, for each expert. By default 0.9, 0.8, and so on down to 0.1."""
    uncertain: float | None = Field(default=None, gt=0)
    """Detections from this score up to a pseudo-label's are not taught as background. The paper teaches them so."""
    nms: float = Field(default=0.6, gt=0, le=1)
    gate_margin: float = 0.6
    gate_lr: float = Field(default=1e-3, gt=0)
    ema: float | None = Field(default=None, ge=0, le=1)
    """By default 0.999, or 1 − 3/steps in a run too short for that."""
    weight_decay: float = Field(default=1e-4, ge=0)
    clip: float | None = None

    def lowest_scores(self) -> tuple[float, ...]:
        return self.scores or tuple(max(0.1, 0.9 - 0.1 * index) for index in range(self.experts))

    def units(self) -> Units:
        usual = Units.usual(self.experts, self.split_at, self.gate_margin)
        if any(given is not None and len(given) != self.experts for given in (self.intervals, self.scores)):
            raise SurgeryError(f"`intervals` and `scores` need one entry for each of the {self.experts} experts.")
        return replace(usual, intervals=self.intervals or usual.intervals)


class View(NamedTuple):
    """One image, weakly augmented for the teacher and strongly for the student."""

    index: int  # type: ignore[assignment]
    flipped: bool
    weak: torch.Tensor
    strong: torch.Tensor


class SamoTask(Task[list[View]]):
    """All phases share one step: their losses reach disjoint parameters, so one update equals one per phase."""

    optimiser = torch.optim.Adam

    def __init__(self, base: Network, student: Network, pictures: Sequence[Picture], settings: SamoSettings) -> None:
        self.base = base.requires_grad_(False)
        self.student = student.train()
        self.teacher = copy.deepcopy(student).eval().requires_grad_(False)
        self.teacher.roi_heads.nms_thresh = settings.nms
        self.base.roi_heads.nms_thresh = settings.nms
        self._pictures, self._settings, self.count = pictures, settings, len(pictures)
        self._device = next(student.parameters()).device
        self.scores = settings.lowest_scores()
        self._base_detections: dict[int, Boxes] = {}
        self.label_counts = torch.zeros(settings.experts + 1)
        """The pseudo-labels that each expert has had, and last the images."""

    def parameter_groups(self) -> list[tuple[list[torch.nn.Parameter], float]]:
        named = dict(self.student.named_parameters())
        gate = [named.pop(name) for name in list(named) if name.startswith("gate.")]
        return [(list(named.values()), 1.0), (gate, self._settings.gate_lr / self._settings.lr)]

    def state(self) -> list[torch.Tensor]:
        return [*self.teacher.parameters(), self.label_counts]

    def load(self, indices: list[int], rng: np.random.Generator) -> list[View]:
        views = []
        for index in indices:
            image = as_input(decode(self._pictures[index]), self.base.architecture.image_size)
            flipped = rng.random() < 0.5
            weak = image.flip(2) if flipped else image
            views.append(View(index, flipped, weak, strong(weak, rng)))
        return views

    def losses(self, batch: list[View]) -> Mapping[str, torch.Tensor]:
        student, teacher = self.student, self.teacher
        with torch.no_grad():
            teacher_images, teacher_shared = teacher.shared([view.weak.to(self._device) for view in batch])
            found = teacher.detections(teacher_images, teacher.features(teacher_images, teacher_shared))
        images, shared = student.shared([view.strong.to(self._device) for view in batch])
        losses = {}
        self.label_counts[-1] += len(batch)
        for expert, lowest in enumerate(self.scores):
            labels = [pseudo_labels(each, lowest, self._settings.uncertain) for each in found]
            self.label_counts[expert] += sum(len(each["labels"]) for each in labels)
            # An image without pseudo-labels would teach that all of it is background.
            kept = [index for index, each in enumerate(labels) if len(each["labels"])]
            if kept:
                own = ImageList(images.tensors[kept], [images.image_sizes[index] for index in kept])
                losses[f"expert_{expert}"] = self._expert_loss(expert, own, shared[kept], [labels[i] for i in kept])
        if student.gate is not None:
            targets = torch.stack([self._gate_target(view, grid_of(teacher_images)) for view in batch])
            losses["gate"] = dice_loss(student.gate(teacher_shared, grid_of(teacher_images)), targets)
        return losses

    def _expert_loss(self, expert: int, images: ImageList, shared: torch.Tensor, labels: list[Boxes]) -> torch.Tensor:
        """One expert's detection loss. Only expert 0 trains the shared modules."""
        student, trains_shared = self.student, expert == 0
        with contextlib.nullcontext() if trains_shared else _frozen(student.rpn, student.roi_heads):
            features = student.experts[expert](shared if trains_shared else shared.detach())
            return torch.stack([*student.losses(images, features, labels).values()]).sum()

    def _gate_target(self, view: View, grid: tuple[int, int]) -> torch.Tensor:
        """The base detector never changes, so it sees each image once."""
        if view.index not in self._base_detections:
            unflipped = view.weak.flip(2) if view.flipped else view.weak
            with torch.no_grad():
                (self._base_detections[view.index],) = self.base([unflipped.to(self._device)])
        boxes, scores = (self._base_detections[view.index][key] for key in ("boxes", "scores"))
        assert self.student.architecture.units is not None
        intervals = self.student.architecture.units.intervals
        return gate_targets(mirrored(boxes, view.weak.shape[2]) if view.flipped else boxes, scores, intervals, grid)

    def after_step(self, step: int, steps: int) -> bool:
        decay = min(0.999, max(0.0, 1 - 3 / steps)) if self._settings.ema is None else self._settings.ema
        with torch.no_grad():
            torch._foreach_lerp_(list(self.teacher.parameters()), list(self.student.parameters()), 1 - decay)
        return False


def pseudo_labels(found: Boxes, lowest: float, uncertain: float | None) -> Boxes:
    """The detections from the score `lowest` up as labels, and those from `uncertain` up to it as uncertain boxes."""
    sure = found["scores"] >= lowest
    unsure = ~sure & (found["scores"] >= (lowest if uncertain is None else uncertain))
    return {"boxes": found["boxes"][sure], "labels": found["labels"][sure], "uncertain": found["boxes"][unsure]}


@contextlib.contextmanager
def _frozen(*modules: torch.nn.Module) -> Iterator[None]:
    """Gradients pass through what these modules compute meanwhile, but not into their weights."""
    for module in modules:
        module.requires_grad_(False)
    try:
        yield
    finally:
        for module in modules:
            module.requires_grad_(True)


def samo_task(base: ws.Model, pictures: Sequence[Picture], settings: SamoSettings, device: torch.device) -> SamoTask:
    student = load_network(expanded(base, settings.units(), settings.seed), device)
    return SamoTask(load_network(base, device), student, pictures, settings)


def train_samo(
    model: ModelLike,
    *,
    images: PathLike | Sequence[PathLike],
    out: PathLike,
    config: PathLike | None = None,
    force: bool = False,
    **flags: Any,
) -> TrainingResult:
    """Adapt a base detector without labels or source data, and save the teacher. `flags` are `SamoSettings`."""
    settings, base = SamoSettings.resolve(config, **flags), ws.open_model(model)
    classes = architecture_of(base).classes
    model_destination(out, base.paths, force=force)
    places = images if isinstance(images, Sequence) and not isinstance(images, str) else [images]
    pictures, runtime = find_pictures(places), Runtime(settings)
    inputs = {"model": base.identity, "images": Dataset(Path("images"), {}, pictures).identity}
    run = Run(Path(out), settings, runtime, inputs, force=force)
    task = samo_task(base, pictures, settings, runtime.device)
    options = settings.model_dump(mode="json", exclude=RUNTIME_ONLY_SETTINGS)
    write = partial(save_network, task.teacher, record("train samo", options, inputs), force=force)
    run.try_writing([], write)
    trained = run.train(task)
    run.finish(write)
    rates = (task.label_counts[:-1] / task.label_counts[-1]).tolist()
    notes = tuple(
        f"Expert {expert} had only {rate:.2f} pseudo-labels an image at a score of {lowest:g}, and learns to take what "
        "they miss for background. Compare with the base detector, and lower `scores` and `intervals`."
        for expert, (rate, lowest) in enumerate(zip(rates, task.scores, strict=True))
        if rate < _FEW_PSEUDO_LABELS
    )
    details = {
        "classes": list(classes),
        "images": len(pictures),
        "pseudo_labels_per_image": [round(rate, 2) for rate in rates],
    }
    return TrainingResult(Path(out), trained, details, notes)
