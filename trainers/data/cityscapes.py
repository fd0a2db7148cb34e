"""Cityscapes and Foggy Cityscapes, as their archives unpack into one folder.

A box is that of an instance's visible pixels. Its polygon also covers what later polygons hide.
"""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from trainers.data.dataset import Box, Dataset, Picture
from trainers.data.images import with_true_sizes
from weightsurgery import SurgeryError
from weightsurgery.toolkit import documents, read_small, run_in_threads

_IDS = {"person": 24, "rider": 25, "car": 26, "truck": 27, "bus": 28, "train": 31, "motorcycle": 32, "bicycle": 33}
_NAMES = {number: name for name, number in _IDS.items()}
# In a mask, a class's instances count up from its id times this. Its groups have the id itself.
_INSTANCES = 1000
_MASK, _POLYGONS = "_gtFine_instanceIds.png", "_gtFine_polygons.json"
_DENSEST_FOG = "0.02"


def read_cityscapes(images: Path, split: str) -> Dataset:
    """`images` is leftImg8bit or leftImg8bit_foggy, with gtFine beside it. `val@0.01` chooses a thinner fog."""
    split, _, beta = split.partition("@")
    ending = f"_foggy_beta_{beta or _DENSEST_FOG}" if images.name.endswith("foggy") else ""
    labels = images.parent / "gtFine" / split
    files = {  # A mask takes the place of its polygons.
        f"{file.parent.name}/{file.name.removesuffix(kind)}": file
        for kind in (_POLYGONS, _MASK)
        for file in labels.glob(f"*/[!.]*{kind}")
    }
    if not files:
        raise SurgeryError(f"{labels} holds no instance masks or polygons. Unpack gtFine_trainvaltest.zip there.")
    jobs = [
        (partial(_picture, files[name], images / split / f"{name}_leftImg8bit{ending}.png", number), 1)
        for number, name in enumerate(sorted(files), 1)
    ]
    return Dataset(images, {name: number for number, name in enumerate(_IDS, 1)}, with_true_sizes(run_in_threads(jobs)))


def _picture(labels: Path, image: Path, number: int) -> Picture:
    mask = _read_mask(labels) if labels.name.endswith(_MASK) else _draw_mask(labels)
    boxes = []
    for value, found in enumerate(ndimage.find_objects(mask), 1):
        is_group = value < _INSTANCES
        if found and (name := _NAMES.get(value if is_group else value // _INSTANCES)):
            rows, columns = found
            boxes.append(Box(name, (columns.start, rows.start, columns.stop, rows.stop), crowd=is_group))
    return Picture(image, number, mask.shape[1], mask.shape[0], tuple(boxes))


def _read_mask(file: Path) -> np.ndarray:
    try:
        with Image.open(file) as image:
            if not image.mode.startswith("I"):
                raise ValueError("it is not 16-bit grey, so it cannot hold instance ids")
            return np.asarray(image)
    except (OSError, ValueError) as error:
        raise SurgeryError(f"{file} is not a Cityscapes instance mask ({error}). Unpack it again.") from None


def _draw_mask(file: Path) -> np.ndarray:
    """The instance mask, as Cityscapes makes it: each polygon is painted over those before it."""
    document = documents.parse(read_small(file), str(file), check_depth=False)
    try:
        mask = Image.new("I", (document["imgWidth"], document["imgHeight"]))
        canvas, unused = ImageDraw.Draw(mask), {name: number * _INSTANCES for name, number in _IDS.items()}
        for item in document["objects"]:
            label = item["label"]
            if item.get("deleted") or label == "license plate":  # A plate stays part of its vehicle.
                continue
            if label in _IDS:
                value = unused[label]
                unused[label] += 1
            else:
                value = _IDS.get(label.removesuffix("group"), 0)
            canvas.polygon([tuple(point) for point in item["polygon"]], fill=value)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise SurgeryError(f"{file} is not a Cityscapes polygon file ({error!r}). Unpack it again.") from None
    return np.asarray(mask)
