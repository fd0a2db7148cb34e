"""Trains ABRA's experts: one per domain, which knows only "object", and one per class, which is a residual."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import weightsurgery as ws
from trainers.abra.settings import ClassSettings, DomainSettings, ExpertSettings
from trainers.abra.task import DetectionTask
from trainers.data.dataset import OBJECT, Dataset, Picture, canonical_name, phrases_for
from trainers.data.images import find_pictures
from trainers.data.open import DataLike, open_dataset
from trainers.detectors.base import Detector
from trainers.detectors.features import CachedStem, FeatureCache
from trainers.detectors.registry import DEFAULT_MODEL, open_detector
from trainers.loop import RUNTIME_ONLY_SETTINGS, Run
from trainers.result import TrainingResult
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.nn import SVFT
from weightsurgery.toolkit import ModelLike, PathLike, model_destination, record, refuse_all


def train_domain(
    model: ModelLike = DEFAULT_MODEL,
    *,
    data: DataLike,
    out: PathLike,
    over: ModelLike | None = None,
    config: PathLike | None = None,
    force: bool = False,
    **flags: Any,
) -> TrainingResult:
    """Train the encoder's attention on the three commonest classes, all called "object".

    `flags` are `DomainSettings`.
    """
    settings = DomainSettings.resolve(config, **flags)
    dataset = open_dataset(data, settings.split)
    objects = dataset.commonest_classes() if settings.labels == "object" else []
    if objects:
        dataset = dataset.relabelled(dict.fromkeys(objects, OBJECT))
    return _train(ws.open_model(model, over=over), dataset, settings, Path(out), force, objects)


def train_class(
    model: ModelLike = DEFAULT_MODEL,
    *,
    data: DataLike,
    classes: str | Sequence[str],
    out: PathLike,
    over: ModelLike | None = None,
    config: PathLike | None = None,
    force: bool = False,
    **flags: Any,
) -> TrainingResult:
    """Train an SVFT residual on the images that hold these classes, and only their boxes.

    `flags` are `ClassSettings`.
    """
    settings = ClassSettings.resolve(config, **flags)
    if settings.full and "lr" not in settings.model_fields_set:  # SVFT's rate would wreck whole matrices.
        settings = settings.model_copy(update={"lr": DomainSettings().lr})
    dataset = open_dataset(data, settings.split)
    names = dataset.find([classes] if isinstance(classes, str) else classes)
    counts = dataset.box_counts()
    refuse_all([f"{dataset.path} has no box of {name!r} to train on." for name in names if not counts[name]])
    dataset = dataset.relabelled({name: name for name in names})
    return _train(ws.open_model(model, over=over), dataset, settings, Path(out), force)


def _style_images(settings: ExpertSettings) -> list[Picture]:
    """The target's images that FDA takes its styles from."""
    if not settings.fda:
        return []
    return find_pictures(settings.fda if isinstance(settings.fda, list) else [settings.fda])


def _trained_tensors(detector: Detector, *, with_parameters: bool) -> dict[str, torch.Tensor]:
    """The head's trained tensors, and `with_parameters` all that the optimiser changed in place."""
    if not with_parameters:
        return detector.trained_head_tensors()
    parameters = detector.model.named_parameters(remove_duplicate=False)
    return {
        name: parameter for name, parameter in parameters if parameter.requires_grad
    } | detector.trained_head_tensors()


def _train(
    base: ws.Model, data: Dataset, settings: ExpertSettings, out: Path, force: bool, objects: Sequence[str] = ()
) -> TrainingResult:
    """`objects` are the classes that were relabelled as "object"."""
    is_domain = isinstance(settings, DomainSettings)
    model_destination(out, (*base.paths, data.path), is_folder=is_domain, force=force)
    data = data.with_targets(settings.shots, settings.seed)
    styles = _style_images(settings)
    runtime = Runtime(settings)
    detector = open_detector(base, runtime.device, settings.image_size)
    model = detector.model
    phrases = phrases_for(list(data.classes), settings.prompts)
    distinct = {canonical_name(phrase) for phrase in phrases}
    if len(distinct) < len(phrases):
        raise SurgeryError("Two classes have the same prompt, so they cannot be told apart. Give each its own.")
    detector.set_prompt(phrases, learning=True)
    svft = None
    if isinstance(settings, ClassSettings) and not settings.full:
        svft = SVFT(model, include=detector.adapted, off_diag=settings.off_diag)
    else:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(detector.uses(name) if settings.full else detector.adapts(name))

    inputs = {"model": base.identity, "data": data.identity}
    run = Run(out, settings, runtime, {**inputs, "styles": len(styles)}, force=force)
    stem = CachedStem(detector, runtime, FeatureCache(settings.cache))
    task = DetectionTask(detector, stem, data, styles, settings)
    details = {"classes": list(data.classes), "images": len(data.pictures)}
    if objects:
        details["object_classes"] = list(objects)
    options = settings.model_dump(mode="json", exclude=RUNTIME_ONLY_SETTINGS) | {"fda": bool(styles), **details}

    def write(path: Path) -> None:
        ws.save_trained(
            base,
            tensors=_trained_tensors(detector, with_parameters=svft is None),
            residual=svft.residual() if svft else None,
            files=detector.side_files(),
            name="+".join(data.classes),
            record=record("train domain" if is_domain else "train class", options, inputs),
            out=path,
            emit="checkpoint" if is_domain else "residual",
            as_folder=True,
            partial=isinstance(settings, DomainSettings) and settings.partial,
            force=force,
        )

    run.try_writing(task.parameters(), write)
    trained = run.train(task)
    run.finish(write)
    return TrainingResult(out, trained, details)
