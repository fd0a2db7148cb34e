"""Scores a detector on labelled images."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import weightsurgery as ws
from trainers.data.dataset import OBJECT, Dataset, canonical_name, phrases_for
from trainers.data.open import DataLike, open_dataset
from trainers.detectors.features import FeatureCache
from trainers.detectors.predictor import PromptedPredictor
from trainers.evaluation.metrics import Detections, Evaluation, coco_results, score
from trainers.evaluation.predictor import InferenceSettings, Predictor
from trainers.samo.predictor import SamoPredictor
from weightsurgery import SurgeryError
from weightsurgery.toolkit import RECORD_KEY, Destination, ModelLike, PathLike, ResidualLike, documents
from weightsurgery.toolkit.samo import is_samo


def evaluate(
    model: ModelLike,
    *,
    data: DataLike,
    classes: Sequence[str] = (),
    residual: ResidualLike | None = None,
    over: ModelLike | None = None,
    split: str | None = None,
    predictions: PathLike | None = None,
    force: bool = False,
    **flags: Any,
) -> Evaluation:
    """COCO metrics for `classes`: by default those that the residual was trained on, or all.

    `flags` are `InferenceSettings`.
    """
    expert = None if residual is None else ws.load_residual(residual)
    classes, settings = with_recorded_classes(expert, classes, InferenceSettings.resolve(**flags))
    dataset = open_dataset(data, split, purpose="val")
    checkpoint = ws.open_model(model, over=over, residual=expert)
    dataset = select_classes(dataset, classes, checkpoint)
    destination = Destination(Path(predictions), force=force) if predictions else None
    if destination:
        destination.check([dataset.path, *checkpoint.paths, *(expert.origin.paths if expert else ())])
    evaluation, found = measure(open_predictor(checkpoint, settings), dataset, settings.prompts)
    if destination:
        with destination.staged() as draft:
            draft.write_text(json.dumps(coco_results(dataset, found)))
    return evaluation


def open_predictor(checkpoint: ws.Model, settings: InferenceSettings, cache: FeatureCache | None = None) -> Predictor:
    """The predictor for any of the project's detectors."""
    if is_samo(checkpoint):
        return SamoPredictor(checkpoint, settings)
    return PromptedPredictor(checkpoint, settings, cache)


def with_recorded_classes(
    residual: ws.Residual | None, classes: Sequence[str], settings: InferenceSettings
) -> tuple[Sequence[str], InferenceSettings]:
    """The classes and prompts that a class expert records, where the user gives none."""
    trained = residual.record.get("options", {}) if residual else {}
    if isinstance(classes, str):
        classes = [classes]
    classes = classes or trained.get("classes", ())
    wanted = set(map(canonical_name, classes))
    prompts = {name: phrase for name, phrase in trained.get("prompts", {}).items() if canonical_name(name) in wanted}
    return classes, settings.model_copy(update={"prompts": prompts | settings.prompts})


def select_classes(data: Dataset, classes: Sequence[str], model: ws.Model | None = None) -> Dataset:
    """The data with only these classes. "object", unless the data has it, is what the domain expert `model` learnt."""
    asks_only_for_object = [canonical_name(name) for name in classes] == [OBJECT]
    if asks_only_for_object and OBJECT not in map(canonical_name, data.classes):
        data = data.relabelled(dict.fromkeys(_learnt_objects(model, data) or data.commonest_classes(), OBJECT))
    elif classes:
        data = data.relabelled({name: name for name in data.find(classes)})
    if not data.box_counts():
        raise SurgeryError(
            f"{data.path} has no box of {', '.join(data.classes) or 'any class'}, so there is nothing to score."
        )
    return data


def _learnt_objects(model: ws.Model | None, data: Dataset) -> list[str]:
    """The data's classes that the model records as its "object". Another split may have other commonest classes."""
    if model is None:
        return []
    made = documents.parse(model.metadata.get(RECORD_KEY, "{}"), f"The record in {model.label}")
    learnt = set(map(canonical_name, made.get("options", {}).get("object_classes", ())))
    return [name for name in data.classes if canonical_name(name) in learnt]


def measure(predictor: Predictor, data: Dataset, prompts: Mapping[str, str]) -> tuple[Evaluation, list[Detections]]:
    """Run the predictor on the data: its scores, and each image's detections."""
    unknown = predictor.set_prompt(phrases_for(list(data.classes), prompts))
    found = predictor.predict(data.pictures)
    note = (
        f"The model has no class {', '.join(unknown)}, and scores 0 there. --prompt CLASS=NAME asks for another name."
    )
    return replace(score(data, found), notes=(note,) if unknown else ()), found
