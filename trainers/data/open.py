"""Opens whatever `--data` names."""

from dataclasses import replace
from pathlib import Path

from trainers.data.cityscapes import read_cityscapes
from trainers.data.coco import read_coco
from trainers.data.dataset import Dataset, canonical_name, normalize_spaces
from trainers.data.splits import choose_split, is_named_for
from trainers.data.yolo import read_yolo
from weightsurgery import SurgeryError
from weightsurgery.toolkit import PathLike, user_path

DataLike = PathLike | Dataset


def open_dataset(data: DataLike, split: str | None = None, *, purpose: str = "train") -> Dataset:
    """Read and check a data set. Where a folder has several splits, `split` chooses, and by default `purpose` does."""
    if isinstance(data, Dataset):
        return data
    path = user_path(data)
    if not path.exists():
        raise SurgeryError(f"{path}: no such file or folder.")
    found = _read(path, split, split or purpose)
    if not found.pictures:
        raise SurgeryError(f"{path} lists no images.")
    if not all(map(normalize_spaces, found.classes)):
        raise SurgeryError(f"{path} has a class without a name.")
    # `Bus` and `bus` in one data set are one class.
    spelling = {canonical_name(name): name for name in reversed(list(found.classes))}
    names = {name: normalize_spaces(spelling[canonical_name(name)]) for name in found.classes}
    if all(name == new for name, new in names.items()):
        return found
    return replace(
        found.relabelled(names), classes={names[name]: found.classes[spelling[canonical_name(name)]] for name in names}
    )


def _read(path: Path, asked: str | None, split: str) -> Dataset:
    if path.is_file():
        return _read_file(path, asked, split)
    if (path / "gtFine").is_dir() or path.name.startswith("leftImg8bit"):
        return read_cityscapes((path / "leftImg8bit" if (path / "gtFine").is_dir() else path).absolute(), split)
    if _holds_voc(path):
        listings = [file for file in path.glob("ImageSets/Main/*.txt") if "_" not in file.stem]
        return _read_voc(path, choose_split(listings, path, asked, split) if listings or asked else None)
    patterns = ("*.json", "annotations/*.json", "*/_annotations.coco.json")
    if cocos := {file for pattern in patterns for file in path.glob(pattern)}:
        instances = [file for file in cocos if file.name.startswith("instances_")]
        return read_coco(choose_split(instances or list(cocos), path, asked, split))
    yamls = [*path.glob("[!.]*.yaml"), *path.glob("[!.]*.yml")]
    if len(yamls) == 1:
        return read_yolo(yamls[0], split)
    if folders := [folder for folder in path.glob("[!.]*") if _holds_voc(folder)]:
        return _read(choose_split(folders, path, asked, split), None, split)
    raise SurgeryError(
        f"{path} holds no COCO JSON, YOLO data.yaml, VOC Annotations or Cityscapes gtFine. Name the file."
    )


def _read_file(path: Path, asked: str | None, split: str) -> Dataset:
    suffix, whole = path.suffix.lower(), path.absolute()
    if suffix in (".yaml", ".yml"):
        return read_yolo(path, split)
    if asked and not is_named_for(f"{whole.parent.name}/{path.name}", asked):
        raise SurgeryError(f"{path} is one split, and is not named {asked}. Give its folder, or leave --split out.")
    if suffix == ".txt" and whole.parent.parent.name == "ImageSets":
        return _read_voc(whole.parents[2], path)
    if suffix in (".txt", ".xml"):
        raise SurgeryError(f"{path} is only a part of a data set. Give its folder, or YOLO's data.yaml.")
    return read_coco(path)


def _holds_voc(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in ("[Aa]nnotations/*.[xX][mM][lL]", "*.[xX][mM][lL]"))


def _read_voc(root: Path, listing: Path | None) -> Dataset:
    from trainers.data.voc import read_voc  # supervision is slow to import.

    return read_voc(root, listing)
