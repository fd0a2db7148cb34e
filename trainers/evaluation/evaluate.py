"""Scores a detector on labelled images."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import weightsurgery as ws
from trainers.data.dataset import OBJECT, Dataset, phrases_for, plain
from trainers.data.open import DataLike, open_dataset
from trainers.detectors.features import FeatureCache
from trainers.detectors.predictor import PromptedPredictor
from trainers.evaluation.metrics import Evaluation, Found, coco_results, score
from trainers.evaluation.predictor import Inference, Predictor
from trainers.samo.predictor import SamoPredictor
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Destination, ModelLike, PathLike, ResidualLike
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

    `flags` are `Inference`.
    """
    expert = None if residual is None else ws.load_residual(residual)
    classes, settings = as_trained(expert, classes, Inference.resolve(**flags))
    dataset = scored_part(open_dataset(data, split, purpose="val"), classes)
    checkpoint = ws.open_model(model, over=over, residual=expert)
    destination = Destination(Path(predictions), force=force) if predictions else None
    if destination:
        destination.check([dataset.path, *checkpoint.paths, *(expert.origin.paths if expert else ())])
    evaluation, found = measure(open_predictor(checkpoint, settings), dataset, settings.prompts)
    if destination:
        with destination.staged() as draft:
            draft.write_text(json.dumps(coco_results(dataset, found)))
    return evaluation


def open_predictor(checkpoint: ws.Model, settings: Inference, cache: FeatureCache | None = None) -> Predictor:
    return (
        SamoPredictor(checkpoint, settings) if is_samo(checkpoint) else PromptedPredictor(checkpoint, settings, cache)
    )


def as_trained(
    residual: ws.Residual | None, classes: Sequence[str], settings: Inference
) -> tuple[Sequence[str], Inference]:
    """The classes and prompts that a class expert records, where the user gives none."""
    trained = residual.record.get("options", {}) if residual else {}
    classes = [classes] if isinstance(classes, str) else classes or trained.get("classes", ())
    wanted = set(map(plain, classes))
    prompts = {name: phrase for name, phrase in trained.get("prompts", {}).items() if plain(name) in wanted}
    return classes, settings.model_copy(update={"prompts": prompts | settings.prompts})


def scored_part(data: Dataset, classes: Sequence[str]) -> Dataset:
    """The data with only these classes. "object", unless the data has it, is what a domain expert learns."""
    if list(map(plain, classes)) == [OBJECT] and OBJECT not in map(plain, data.classes):
        data = data.relabelled(dict.fromkeys(data.frequent(), OBJECT))
    elif classes:
        data = data.relabelled({name: name for name in data.find(classes)})
    if not data.box_counts():
        raise SurgeryError(
            f"{data.path} has no box of {', '.join(data.classes) or 'any class'}, so there is nothing to score."
        )
    return data


def measure(predictor: Predictor, data: Dataset, prompts: Mapping[str, str]) -> tuple[Evaluation, list[Found]]:
    unknown = predictor.ask(phrases_for(list(data.classes), prompts))
    found = predictor.predict(data.pictures)
    note = (
        f"The model has no class {', '.join(unknown)}, and scores 0 there. --prompt CLASS=NAME asks for another name."
    )
    return replace(score(data, found), notes=(note,) if unknown else ()), found
