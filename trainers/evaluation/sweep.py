"""Chooses how to move a class expert, by trying each way on a validation set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import weightsurgery as ws
from trainers.data.open import DataLike, open_dataset
from trainers.detectors.features import FeatureCache
from trainers.evaluation.evaluate import measure, open_predictor, select_classes, with_recorded_classes
from trainers.evaluation.predictor import InferenceSettings
from weightsurgery.toolkit import (
    Document,
    ModelLike,
    PathLike,
    ResidualLike,
    finite_scale,
    model_destination,
    moved_model,
    one_of,
    the_finetune,
)

STAY = "source"
METHODS: dict[str, Callable[..., ws.Summary]] = {
    STAY: ws.analogy,
    "analogy": ws.analogy,
    "teleport": ws.teleport,
    "project": partial(ws.teleport, align="project"),
    "paramdelta": ws.paramdelta,
}


@dataclass(frozen=True)
class Sweep:
    candidates: list[Document]
    """Each with `method`, `scale`, `AP` and `AP50`; the best comes first."""
    out: Path | None

    def as_json(self) -> Document:
        return {"best": self.candidates[0], "candidates": self.candidates, "out": self.out and str(self.out)}


def sweep(
    residual: ResidualLike | None = None,
    *,
    source: ModelLike,
    target: ModelLike,
    data: DataLike,
    tuned: ModelLike | None = None,
    classes: Sequence[str] = (),
    methods: Sequence[str] = (),
    scales: Sequence[float] = (),
    metric: str = "AP50",
    over: ModelLike | None = None,
    split: str | None = None,
    out: PathLike | None = None,
    force: bool = False,
    **flags: Any,
) -> Sweep:
    """Score each method at each scale, always with "stay on the source", and write the best to `out` if given."""
    one_of("metric", metric, "AP", "AP50")
    for method in methods:
        one_of("method", method, *METHODS)
    scales = sorted(set(scales or (0.5, 0.75, 1.0, 1.25)), key=lambda scale: abs(scale - 1))
    for scale in scales:
        finite_scale(scale)
    finetune = the_finetune(residual, tuned)
    classes, settings = with_recorded_classes(finetune, classes, InferenceSettings.resolve(**flags))
    dataset = open_dataset(data, split, purpose="val")
    old, new = (ws.open_model(model, over=over) for model in (source, target))
    dataset = select_classes(dataset, classes, new)
    if out is not None:
        model_destination(out, (*old.paths, *new.paths), is_folder=new.form == "folder", force=force)
    cache = FeatureCache(settings.cache)
    candidates: list[Document] = []

    def arguments(method: str, scale: float) -> dict[str, Any]:
        return {"source": old, "target": old if method == STAY else new, "scale": scale, "device": settings.device}

    for method in dict.fromkeys([STAY, *(methods or METHODS)]):
        own_scales = [1.0, *scales] if method == STAY else scales
        for scale in dict.fromkeys(own_scales):
            model = moved_model(METHODS[method], finetune, **arguments(method, scale), dtype="float32")
            scores, _ = measure(open_predictor(model, settings, cache), dataset, settings.prompts)
            candidates.append({"method": method, "scale": scale, "AP": scores.mean("AP"), "AP50": scores.mean("AP50")})
    candidates.sort(key=lambda candidate: -candidate[metric])  # On a tie, the simpler method and the scale nearer 1.
    if out is None:
        return Sweep(candidates, None)
    method, scale = candidates[0]["method"], candidates[0]["scale"]
    return Sweep(candidates, METHODS[method](finetune, **arguments(method, scale), out=out, force=force).out)
