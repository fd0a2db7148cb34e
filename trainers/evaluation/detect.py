"""Draws what a detector finds."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import weightsurgery as ws
from trainers.data.dataset import phrases_for
from trainers.data.images import decode, find_pictures, relative_names
from trainers.evaluation.evaluate import open_predictor, with_recorded_classes
from trainers.evaluation.metrics import Detections
from trainers.evaluation.predictor import InferenceSettings
from weightsurgery import SurgeryError
from weightsurgery.toolkit import (
    Destination,
    Document,
    ModelLike,
    PathLike,
    ResidualLike,
    documents,
    nearest,
    refuse_all,
)


def detect(
    model: ModelLike,
    images: Sequence[PathLike],
    *,
    out: PathLike = "detections",
    classes: Sequence[str] = (),
    residual: ResidualLike | None = None,
    over: ModelLike | None = None,
    threshold: float = 0.3,
    masks: bool = False,
    force: bool = False,
    **flags: Any,
) -> dict[str, list[Document]]:
    """Write each image with its boxes into `out`, beside `detections.json`, which is also returned."""
    expert = None if residual is None else ws.load_residual(residual)
    classes, settings = with_recorded_classes(expert, classes, InferenceSettings.resolve(**flags))
    pictures = find_pictures(images)
    checkpoint = ws.open_model(model, over=over, residual=expert)
    destination = Destination(Path(out), is_folder=True, force=force).check(
        [*checkpoint.paths, *(picture.path for picture in pictures)]
    )
    predictor = open_predictor(checkpoint, settings)
    classes = classes or predictor.class_names()
    if not classes:
        raise SurgeryError(f"{checkpoint.label} finds whatever it is asked for. Name that with --class.")
    unknown = predictor.set_prompt(phrases_for(classes, settings.prompts))
    refuse_all(
        [
            f"{checkpoint.label} has no class {name!r}. Nearest: {nearest(name, predictor.class_names())}."
            for name in unknown
        ]
    )
    results = {}
    with destination.staged() as draft:
        for picture, name, found in zip(pictures, relative_names(pictures), predictor.predict(pictures), strict=True):
            kept = Detections(*(part[found.scores >= threshold] for part in found))
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            image = tinted(decode(picture), predictor.regions(picture)) if masks else decode(picture)
            drawn(image, kept, classes).save(draft / name, quality=92)
            results[name] = [
                {"class": classes[label], "score": score, "box": box}
                for box, score, label in zip(*(part.tolist() for part in kept), strict=True)
            ]
        (draft / "detections.json").write_bytes(documents.readable(results))
    return results


def _colour(index: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.12 + 0.382 * index) % 1, 0.7, 1))


def tinted(image: Image.Image, regions: np.ndarray) -> Image.Image:
    """Expert 0's regions stay as they are, and each later expert's take a colour."""
    colours = np.array([_colour(index) for index in range(regions.max() + 1)])[regions]
    share = 0.4 * (regions > 0)[..., None]
    return Image.fromarray((np.asarray(image) * (1 - share) + colours * share).astype(np.uint8))


def drawn(image: Image.Image, found: Detections, classes: Sequence[str]) -> Image.Image:
    canvas, thickness = ImageDraw.Draw(image), max(2, max(image.size) // 400)
    font = ImageFont.load_default(5 * thickness + 1)
    for index in found.scores.argsort():
        label, box = int(found.labels[index]), found.corners[index].tolist()
        colour = _colour(label)
        text, place = f"{classes[label]} {found.scores[index]:.2f}", (box[0], max(0, box[1] - 6 * thickness))
        canvas.rectangle(box, outline=colour, width=thickness)
        canvas.rectangle(canvas.textbbox(place, text, font), fill=colour)
        canvas.text(place, text, "black", font)
    return image
