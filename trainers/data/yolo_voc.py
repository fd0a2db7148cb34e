"""YOLO and Pascal VOC, with supervision reading the boxes."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from defusedxml import ElementTree

from trainers.data.dataset import Box, Dataset, Picture
from trainers.data.images import images_under, with_true_sizes
from weightsurgery import SurgeryError
from weightsurgery.toolkit import read_small, read_yaml, refuse_all

with warnings.catch_warnings(action="ignore"):  # It asks for OpenCV, which reading boxes does not use.
    from supervision.dataset.formats.pascal_voc import detections_from_xml_obj
    from supervision.dataset.formats.yolo import yolo_annotations_to_detections


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in read_small(path).decode("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise SurgeryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_yolo(path: Path, split: str) -> Dataset:
    """`path` is the data set's YAML file. Labels lie where the images do, with `labels` for `images`."""
    settings = read_yaml(path)
    listed, entry = settings.get("names"), settings.get(split)
    if not isinstance(listed, list | dict) or not entry:
        raise SurgeryError(
            f"{path} needs `names` and `{split}` entries to be a YOLO data set. Choose a split with --split."
        )
    numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
    names = {str(number): str(name) for number, name in numbered}
    entries = entry if isinstance(entry, list) else [entry]
    places = [_yolo_place(path, str(settings.get("path") or ""), str(one)) for one in entries]
    files = [file for place in places for file in _yolo_images(place)]
    pictures, problems = [], []
    for picture in with_true_sizes([Picture(file, number, 0, 0) for number, file in enumerate(files, 1)]):
        labels = _labels_for(picture.path).with_suffix(".txt")
        try:
            found = yolo_annotations_to_detections(
                _lines(labels) if labels.exists() else [], (picture.width, picture.height), False
            )
            pictures.append(replace(picture, boxes=_boxes(found, [names[str(number)] for number in found.class_id])))
        except KeyError as error:
            problems.append(f"{labels} uses class {error}, which {path} does not name.")
        except (ValueError, IndexError) as error:
            problems.append(f"{labels} is not lines of `class x y width height` ({error}).")
        else:
            if len(found) and found.xyxy.max() > 2 * max(picture.width, picture.height):
                problems.append(
                    f"{labels} has coordinates far outside 0 to 1. YOLO's are shares of the image, not pixels."
                )
    for place in filter(Path.is_dir, places):
        stems = {file.stem for file in files} | {"classes"}
        orphans = (file for file in _labels_for(place).rglob("[!.]*.txt") if file.stem not in stems)
        problems += [f"The image for {file} is missing. Restore it, or remove its labels." for file in orphans]
    refuse_all(problems)
    return Dataset(path, {name: index for index, name in enumerate(names.values())}, pictures)


def _yolo_place(file: Path, root: str, entry: str) -> Path:
    # Exports often carry a root from another machine, or a `../` that their own trainer ignores.
    here, entry = file.parent, entry.replace("\\", "/")
    for place in (here / root / entry, here / entry, here / entry.removeprefix("../")):
        if place.exists():
            return place
    raise SurgeryError(f"{file} lists {entry}, which is not beside it.")


def _yolo_images(place: Path) -> list[Path]:
    """The images in a folder, or those that a text file lists."""
    return images_under(place) if place.is_dir() else [place.parent / line for line in _lines(place)]


def _labels_for(path: Path) -> Path:
    before, found, after = f"{path.absolute().as_posix()}/".rpartition("/images/")
    return Path(f"{before}/labels/{after}") if found else path


def _boxes(found: Any, labels: Sequence[str], crowds: Sequence[bool] | None = None) -> tuple[Box, ...]:
    flags = crowds or [False] * len(labels)
    return tuple(
        Box(label, tuple(corners), flag)
        for label, corners, flag in zip(labels, found.xyxy.tolist(), flags, strict=True)
    )


def read_voc(root: Path, listing: Path | None) -> Dataset:
    """`listing` is a file of ImageSets; without one, every annotation is read."""
    notes = next((root / name for name in ("Annotations", "annotations") if (root / name).is_dir()), root)
    folder = next((root / name for name in ("JPEGImages", "images") if (root / name).is_dir()), root)
    images = {file.stem: file for file in images_under(folder)}
    stems = (
        [line.split()[0] for line in _lines(listing)] if listing else sorted(f.stem for f in notes.glob("[!.]*.xml"))
    )
    pictures, problems = [], []
    for number, stem in enumerate(stems, 1):
        file = notes / f"{stem}.xml"
        try:
            tree = ElementTree.fromstring(read_small(file))
            size = [int(float(tree.findtext(f"size/{side}") or 0)) for side in ("width", "height")]
            found, names = detections_from_xml_obj(tree, [], (size[0] or 1, size[1] or 1))
            difficult = [
                (item.findtext("difficult") or "").strip().lower() in ("1", "true") for item in tree.findall("object")
            ]
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            problems.append(f"{file} is not a valid Pascal VOC annotation ({error}).")
        else:
            boxes = _boxes(found, [names[index] for index in found.class_id], difficult)
            pictures.append(Picture(images.get(stem, folder / f"{stem}.jpg"), number, size[0], size[1], boxes))
    refuse_all(problems)
    labels = sorted({box.label for picture in pictures for box in picture.boxes})
    return Dataset(listing or root, {name: number for number, name in enumerate(labels, 1)}, with_true_sizes(pictures))
