"""Pascal VOC, with supervision reading the boxes."""

import re
import warnings
from pathlib import Path, PureWindowsPath
from typing import Any

from defusedxml import ElementTree

from trainers.data.dataset import Box, Dataset, Picture
from trainers.data.images import images_under, with_true_sizes
from trainers.data.text import read_lines
from weightsurgery.toolkit import read_small, refuse_all

with warnings.catch_warnings(action="ignore"):  # It asks for OpenCV, which reading boxes does not use.
    from supervision.dataset.formats.pascal_voc import detections_from_xml_obj


def read_voc(root: Path, listing: Path | None) -> Dataset:
    """`listing` is a file of ImageSets; without one, every annotation is read."""
    notes = next((root / name for name in ("Annotations", "annotations") if (root / name).is_dir()), root)
    folder = next((root / name for name in ("JPEGImages", "images") if (root / name).is_dir()), root)
    images: dict[str, list[Path]] = {}
    for image in images_under(folder):
        images.setdefault(image.stem, []).append(image)
    files = {file.stem: file for file in notes.glob("[!.]*.[xX][mM][lL]")}
    stems = _listed(listing) if listing else sorted(files)
    pictures, problems = [], []
    for number, stem in enumerate(stems, 1):
        file = files.get(stem, notes / f"{stem}.xml")
        try:
            tree = ElementTree.fromstring(read_small(file))
            width, height = (int(float(tree.findtext(f"size/{side}") or 0)) for side in ("width", "height"))
            boxes = _boxes(tree)
        except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
            problems.append(f"{file} is not a valid Pascal VOC annotation ({error}). Correct it, or export it again.")
            continue
        # Files get renamed in pairs without their <filename> following, so that only settles what the stem cannot.
        stated = PureWindowsPath((tree.findtext("filename") or "").strip()).name
        found = images.get(stem) or [folder / (stated or f"{stem}.jpg")]
        if len(found) > 1:
            found = [image for image in found if image.name == stated]
        if len(found) == 1:
            pictures.append(Picture(found[0], number, width, height, boxes))
        else:
            problems.append(f"{file} fits several images in {folder}. Keep one that is named {stem}.")
    refuse_all(problems)
    labels = sorted({box.label for picture in pictures for box in picture.boxes})
    return Dataset(listing or root, {name: number for number, name in enumerate(labels, 1)}, with_true_sizes(pictures))


def _listed(listing: Path) -> list[str]:
    """The names in a file of ImageSets. In one class's list, a flag follows each."""
    return [re.sub(r"\s+(-1|0|1)$", "", line) for line in read_lines(listing).values()]


def _boxes(tree: Any) -> tuple[Box, ...]:
    items = tree.findall("object")
    if tree.tag != "annotation" or len(items) != len(tree.findall(".//{*}object")):
        raise ValueError("it must be one <annotation>, with each <object> directly in it")
    for item in items:  # supervision would draw a mask for each.
        for polygon in item.findall("polygon"):
            item.remove(polygon)
    found, names = detections_from_xml_obj(tree, [], (1, 1))
    # VOC counts pixels from 1, and includes the last. Roboflow adds 1 to all four edges. supervision's files carry
    # Roboflow's name too, but follow VOC, and name that as their folder.
    if "roboflow" in (tree.findtext("source/database") or "").lower() and tree.findtext("folder") != "VOC":
        found.xyxy[:, 2:] -= 1
    return tuple(
        Box(names[label], tuple(corners), (item.findtext("difficult") or "").strip().lower() in ("1", "true"))
        for item, label, corners in zip(items, found.class_id, found.xyxy.tolist(), strict=True)
    )
