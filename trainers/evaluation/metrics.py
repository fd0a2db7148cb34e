"""COCO's average precision, from faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from trainers.data.dataset import Dataset
from weightsurgery.toolkit import Document


class Detections(NamedTuple):
    """One image's detections."""

    corners: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    """Indices into the classes that were asked for."""


@dataclass(frozen=True)
class Evaluation:
    """Scores in percent. A class with no box in the data has none, and is left out of the means."""

    classes: dict[str, Document]
    """AP and AP50 on all images, and under `holding` on the images that hold the class, as the ABRA paper reports."""
    images: int
    notes: tuple[str, ...] = ()

    def mean(self, metric: str, *, holding: bool = False) -> float:
        scores = [
            (own["holding"] if holding else own)[metric] for own in self.classes.values() if own["AP"] is not None
        ]
        return float(np.mean(scores))

    def as_json(self) -> Document:
        overall, holding = (
            {metric: self.mean(metric, holding=only) for metric in ("AP", "AP50")} for only in (False, True)
        )
        return {**overall, "holding": holding, "images": self.images, "classes": self.classes, "notes": self.notes}


def coco_results(data: Dataset, found: Sequence[Detections]) -> list[Document]:
    categories = list(data.classes.values())
    return [
        {
            "image_id": picture.id,
            "category_id": categories[label],
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
        }
        for picture, own in zip(data.pictures, found, strict=True)
        for (left, top, right, bottom), score, label in zip(*(part.tolist() for part in own), strict=True)
    ]


def score(data: Dataset, found: Sequence[Detections]) -> Evaluation:
    """Each class's AP and AP50, given the detections for each of the data's pictures."""
    # Ids may be text. Numbering them in their own order keeps COCO's way of breaking ties between equal scores.
    ids = sorted((picture.id for picture in data.pictures), key=lambda own: (str(type(own)), own))
    rank = {own: index for index, own in enumerate(ids)}
    data = replace(data, pictures=[replace(picture, id=rank[picture.id] + 1) for picture in data.pictures])
    truth, results = COCO(data.as_coco()), coco_results(data, found)
    detections = truth.loadRes(results) if results else None

    def precision(category: int, images: list[int | str]) -> Document:
        if detections is None:
            return {"AP": 0.0, "AP50": 0.0}
        run = COCOeval_faster(truth, detections, "bbox", print_function=lambda *_: None)
        run.params.catIds, run.params.imgIds, run.params.maxDets = [category], images, [100]
        run.evaluate()
        run.accumulate()
        table = run.eval["precision"][:, :, 0, 0, -1]
        return {"AP": 100 * float(table.mean()), "AP50": 100 * float(table[0].mean())}

    classes, counts = {}, data.box_counts()
    for name, category in data.classes.items():
        holding = [p.id for p in data.pictures if any(box.label == name and not box.crowd for box in p.boxes)]
        own: Document = {"AP": None, "AP50": None, "holding": None}
        if holding:
            own = precision(category, [picture.id for picture in data.pictures])
            own["holding"] = precision(category, holding)
        classes[name] = own | {"boxes": counts[name], "images": len(holding)}
    return Evaluation(classes, len(data.pictures))
