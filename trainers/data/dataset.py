"""A detection data set in memory, whatever format it came in."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from weightsurgery import SurgeryError
from weightsurgery.toolkit import Document, nearest, refuse_all

OBJECT = "object"
_OBJECT_CLASSES = 3


def normalize_spaces(name: str) -> str:
    """A name with its accents composed, and single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def canonical_name(name: str) -> str:
    """A class name without the differences that people do not mean: case, and spaces against underscores."""
    return normalize_spaces(name.casefold().replace("_", " "))


def phrases_for(classes: Sequence[str], prompts: Mapping[str, str]) -> list[str]:
    """What to ask a detector for each class: its prompt if it has one, else its name."""
    given = {canonical_name(name): phrase for name, phrase in prompts.items()}
    if unused := given.keys() - set(map(canonical_name, classes)):
        raise SurgeryError(f"--prompt names {', '.join(sorted(unused))}, but the classes are {', '.join(classes)}.")
    return [given.get(canonical_name(name), name) for name in classes]


@dataclass(frozen=True)
class Box:
    label: str
    corners: tuple[float, float, float, float]
    """Left, top, right, bottom, in pixels."""
    crowd: bool = False
    """A crowd, or a box marked difficult: it is not trained on, and finding it is neither right nor wrong."""
    area: float | None = None


@dataclass(frozen=True)
class Picture:
    path: Path
    id: int | str
    width: int
    height: int
    boxes: tuple[Box, ...] = ()
    upright: bool = True
    """Whether the boxes refer to the image as its EXIF orientation shows it, or to the stored pixels."""
    extra: Mapping[str, Any] = field(default_factory=dict)

    def targets(self) -> list[Box]:
        """The boxes to train on, clipped to the image."""
        limits = (self.width, self.height) * 2
        clipped = (
            replace(box, corners=tuple(np.clip(box.corners, 0, limits).tolist())) for box in self.boxes if not box.crowd
        )
        return [box for box in clipped if box.corners[2] > box.corners[0] and box.corners[3] > box.corners[1]]


@dataclass(frozen=True)
class Dataset:
    path: Path
    classes: Mapping[str, int]
    """Each name with its id in the annotations."""
    pictures: Sequence[Picture]

    def find(self, names: Iterable[str]) -> list[str]:
        """The data's own spelling of each name."""
        own, asked = {canonical_name(name): name for name in self.classes}, list(names)
        refuse_all(
            [
                f"{self.path} has no class {name!r}. Nearest: {nearest(name, self.classes, 3)}."
                for name in asked
                if canonical_name(name) not in own
            ]
        )
        return list(dict.fromkeys(own[canonical_name(name)] for name in asked))

    def box_counts(self) -> Counter[str]:
        return Counter(box.label for picture in self.pictures for box in picture.boxes if not box.crowd)

    def commonest_classes(self) -> list[str]:
        """The three commonest classes, which a domain expert learns as "object"."""
        counts = self.box_counts()
        return sorted(counts, key=lambda name: (-counts[name], name))[:_OBJECT_CLASSES]

    def relabelled(self, names: Mapping[str, str]) -> "Dataset":
        """Only the boxes of these classes, under their new names."""
        pictures = [
            replace(
                picture,
                boxes=tuple(replace(box, label=names[box.label]) for box in picture.boxes if box.label in names),
            )
            for picture in self.pictures
        ]
        return Dataset(self.path, {new: self.classes.get(new, 1) for new in names.values()}, pictures)

    def with_targets(self, shots: int | None = None, seed: int = 0) -> "Dataset":
        """The images that hold a box; with `shots`, that many per class, where more shots extend fewer."""
        holding: dict[str, list[int]] = {name: [] for name in self.classes}
        for index in np.random.default_rng(seed).permutation(len(self.pictures)).tolist():
            for label in {box.label for box in self.pictures[index].targets()}:
                holding[label].append(index)
        kept = sorted({index for indices in holding.values() for index in indices[:shots]})
        if not kept:
            raise SurgeryError(f"{self.path} has no box of {', '.join(self.classes) or 'any class'} to train on.")
        return replace(self, pictures=[self.pictures[index] for index in kept])

    @property
    def identity(self) -> Document:
        listing = repr([(picture.path.name, picture.width, picture.height, picture.boxes) for picture in self.pictures])
        return {"name": self.path.name, "fingerprint": hashlib.sha256(listing.encode()).hexdigest()[:16]}

    def as_coco(self, file_names: Sequence[str] | None = None) -> Document:
        images: list[Document] = []
        annotations: list[Document] = []
        for picture, name in zip(self.pictures, file_names or [each.path.name for each in self.pictures], strict=True):
            images.append(
                {**picture.extra, "id": picture.id, "file_name": name, "width": picture.width, "height": picture.height}
            )
            for box in picture.boxes:
                left, top, right, bottom = box.corners
                size = [round(right - left, 9), round(bottom - top, 9)]
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": picture.id,
                        "category_id": self.classes[box.label],
                        "bbox": [left, top, *size],
                        "area": size[0] * size[1] if box.area is None else box.area,
                        "iscrowd": int(box.crowd),
                    }
                )
        categories = [{"id": number, "name": name} for name, number in self.classes.items()]
        return {"images": images, "annotations": annotations, "categories": categories}


def statistics(data: Dataset) -> Document:
    """What `ws data stats` shows."""
    sides: dict[str, list[float]] = {name: [] for name in data.classes}
    images: Counter[str] = Counter()
    for picture in data.pictures:
        targets = picture.targets()
        images.update({box.label for box in targets})
        for box in targets:
            left, top, right, bottom = box.corners
            sides[box.label].append(((right - left) * (bottom - top)) ** 0.5)
    classes = {
        name: {
            "boxes": len(own),
            "images": images[name],
            "median_side": round(float(np.median(own)), 1) if own else None,
        }
        for name, own in sorted(sides.items(), key=lambda item: (-len(item[1]), item[0]))
    }
    boxes = sum(map(len, sides.values()))
    return {
        "images": len(data.pictures),
        "boxes": boxes,
        "images_without_boxes": sum(not picture.boxes for picture in data.pictures),
        "ignored_boxes": sum(len(picture.boxes) for picture in data.pictures) - boxes,
        "object_classes": data.commonest_classes(),
        "classes": classes,
    }
