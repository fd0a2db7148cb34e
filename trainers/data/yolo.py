"""YOLO data sets: a YAML file, folders of images, and a label file for each image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainers.data.dataset import Box, Dataset, Picture
from trainers.data.images import images_under, with_true_sizes
from trainers.data.splits import spellings
from trainers.data.text import read_lines
from trainers.data.yolo_labels import layout_of
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Document, read_yaml, refuse_all


def read_yolo(path: Path, split: str) -> Dataset:
    """`path` is the data set's YAML file. Labels lie where the images do, with `labels` for `images`."""
    settings = read_yaml(path)
    entry = next((settings[name] for name in spellings(split) if settings.get(name)), None)
    if not isinstance(settings.get("names"), list | dict) or not entry:
        raise SurgeryError(
            f"{path} needs `names` and `{split}` entries to be a YOLO data set. Choose a split with --split."
        )
    names = _class_names(settings, path)
    entries = entry if isinstance(entry, list) else [entry]
    places = [_place(path, str(settings.get("path") or ""), str(one)) for one in entries]
    files = [file for place in places for file in _images(place)]
    pictures = with_true_sizes([Picture(file, number, 0, 0) for number, file in enumerate(files, 1)])
    label_files = list(map(_label_file, files))
    problems = _labels_without_images(places, files)
    if files and not any(map(Path.exists, label_files)):
        problems.append(f"{path} has no label file for any {split} image. They belong in labels/, beside images/.")
    rows = [_rows(file, problems) for file in label_files]
    refuse_all(problems)

    layout = layout_of([row[1:] for own in rows for row in own.values()], settings, path)
    labelled = []
    for picture, file, own in zip(pictures, label_files, rows, strict=True):
        boxes, width, height = [], picture.width, picture.height
        for number, (label, *numbers) in own.items():
            try:
                left, top, right, bottom = layout.corners(numbers)
                if label not in names:
                    raise ValueError(f"uses class {label:g}, which {path} does not name")
            except ValueError as error:
                problems.append(f"Line {number} of {file} {error}. Correct the line.")
            else:
                boxes.append(Box(names[int(label)], (left * width, top * height, right * width, bottom * height)))
        labelled.append(replace(picture, boxes=tuple(boxes)))
    refuse_all(problems)
    return Dataset(path, {name: number for number, name in names.items()}, labelled)


def _class_names(settings: Document, path: Path) -> dict[int, str]:
    listed, names = settings["names"], {}
    for number, name in listed.items() if isinstance(listed, dict) else enumerate(listed):
        if not str(number).isdecimal() or type(name) not in (str, int):  # YAML reads `no` as False.
            raise SurgeryError(f"{path} has `{number}: {name}` among its names. Number them, and put each in quotes.")
        names[int(number)] = str(name)
    if str(settings.get("nc") or len(names)) != str(len(names)):
        raise SurgeryError(f"{path} has {len(names)} names, but its `nc` is {settings['nc']}. Correct one of them.")
    return dict(sorted(names.items()))


def _rows(file: Path, problems: list[str]) -> dict[int, list[float]]:
    """The numbers of each line. An image without a label file has no objects."""
    rows = {}
    for number, line in (read_lines(file) if file.exists() else {}).items():
        try:
            rows[number] = [float(word) for word in line.split()]
        except ValueError:
            problems.append(f"{file} is not lines of `class x y width height`: line {number} is {line!r:.60}.")
            break
    return rows


def _labels_without_images(places: Sequence[Path], images: Sequence[Path]) -> list[str]:
    stems = {file.stem for file in images} | {"classes"}
    labels = (file for place in filter(Path.is_dir, places) for file in _labels_for(place).rglob("[!.]*.[tT][xX][tT]"))
    orphans = (file for file in labels if file.stem not in stems)
    return [f"The image for {file} is missing. Restore it, or remove its labels." for file in orphans]


def _place(file: Path, root: str, entry: str) -> Path:
    # Exports often carry a root from another machine, or a `../` that their own trainer ignores.
    here, entry = file.parent, entry.replace("\\", "/")
    # Roboflow writes `../train/images` for the folder beside the file, so another export's one level up comes last.
    beside = here / entry.removeprefix("../")
    for place in (here / root / entry, here / entry, beside) if root else (beside, here / entry):
        if place.exists():
            return place
    raise SurgeryError(f"{file} lists {entry}, which is not beside it.")


def _images(place: Path) -> list[Path]:
    """The images in a folder, or those that a text file lists."""
    if place.is_dir():
        return images_under(place)
    return [place.parent / line.replace("\\", "/") for line in read_lines(place).values()]


def _label_file(image: Path) -> Path:
    usual, in_capitals = (_labels_for(image).with_suffix(suffix) for suffix in (".txt", ".TXT"))
    return in_capitals if not usual.exists() and in_capitals.exists() else usual


def _labels_for(path: Path) -> Path:
    before, found, after = f"{path.absolute().as_posix()}/".rpartition("/images/")
    labels = Path(f"{before}/labels/{after}")
    return labels if found and Path(before, "labels").is_dir() else path
