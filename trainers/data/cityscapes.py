"""Cityscapes and Foggy Cityscapes, as their archives unpack into one folder."""

from pathlib import Path

import numpy as np

from trainers.data.dataset import Box, Dataset, Picture
from trainers.data.images import with_true_sizes
from weightsurgery import SurgeryError
from weightsurgery.toolkit import documents, read_small

CLASSES = ("person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle")
_DENSEST_FOG = "0.02"


def read_cityscapes(images: Path, split: str) -> Dataset:
    """`images` is leftImg8bit or leftImg8bit_foggy, with gtFine beside it. `val@0.01` chooses a thinner fog."""
    split, _, beta = split.partition("@")
    ending = f"_foggy_beta_{beta or _DENSEST_FOG}" if images.name.endswith("foggy") else ""
    files = sorted((images.parent / "gtFine" / split).glob("*/*_gtFine_polygons.json"))
    if not files:
        raise SurgeryError(
            f"{images.parent / 'gtFine' / split} holds no polygons. Unpack gtFine_trainvaltest.zip there."
        )
    pictures = []
    for number, file in enumerate(files, 1):
        document = documents.parse(read_small(file), str(file), check_depth=False)
        image = (
            images / split / file.parent.name / file.name.replace("gtFine_polygons.json", f"leftImg8bit{ending}.png")
        )
        try:
            size = document["imgWidth"], document["imgHeight"]
            wanted = [
                o for o in document["objects"] if o["label"].removesuffix("group") in CLASSES and not o.get("deleted")
            ]
            boxes = tuple(_box(item["label"], np.clip(item["polygon"], 0, size)) for item in wanted)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise SurgeryError(f"{file} is not a Cityscapes polygon file ({error!r}).") from None
        pictures.append(Picture(image, number, *size, boxes))
    return Dataset(images, {name: number for number, name in enumerate(CLASSES, 1)}, with_true_sizes(pictures))


def _box(label: str, polygon: np.ndarray) -> Box:
    (left, top), (right, bottom) = polygon.min(0).tolist(), polygon.max(0).tolist()
    return Box(label.removesuffix("group"), (left, top, right, bottom), crowd=label.endswith("group"))
