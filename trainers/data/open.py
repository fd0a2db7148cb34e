"""Opens whatever `--data` names."""

import re
from dataclasses import replace
from pathlib import Path

from trainers.data.cityscapes import read_cityscapes
from trainers.data.coco import read_coco
from trainers.data.dataset import Dataset, canonical_name, normalize_spaces
from weightsurgery import SurgeryError
from weightsurgery.toolkit import PathLike, some

DataLike = PathLike | Dataset
_SPLIT_SPELLINGS = {"train": ("train", "trainval"), "val": ("val", "valid", "validation")}


def open_dataset(data: DataLike, split: str | None = None, *, purpose: str = "train") -> Dataset:
    """Read and check a data set. Where a folder has several splits, `split` chooses, and by default `purpose` does."""
    if isinstance(data, Dataset):
        return data
    path = Path(data).expanduser()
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
    if path.is_file() and path.suffix.lower() not in (".yaml", ".yml", ".txt"):
        return read_coco(path)
    if (path / "gtFine").is_dir() or path.name.startswith("leftImg8bit"):
        return read_cityscapes((path / "leftImg8bit" if (path / "gtFine").is_dir() else path).absolute(), split)
    cocos = [
        file for pattern in ("*.json", "annotations/*.json", "*/_annotations.coco.json") for file in path.glob(pattern)
    ]
    yamls = [path] if path.is_file() else [*path.glob("*.yaml"), *path.glob("*.yml")]
    xmls = any(next(path.glob(pattern), None) for pattern in ("[Aa]nnotations/*.xml", "*.xml"))
    if cocos and not xmls:
        instances = [file for file in cocos if file.name.startswith("instances_")]
        return read_coco(_choose(instances or cocos, path, asked, split))
    from trainers.data.yolo_voc import read_voc, read_yolo

    if path.is_file() and path.suffix.lower() == ".txt":
        return read_voc(path.absolute().parents[2], path)
    if xmls:
        listings = [file for file in path.glob("ImageSets/Main/*.txt") if "_" not in file.stem]
        return read_voc(path, _choose(listings, path, asked, split) if listings or asked else None)
    if len(yamls) == 1:
        return read_yolo(yamls[0], split)
    raise SurgeryError(
        f"{path} holds no COCO JSON, YOLO data.yaml, VOC Annotations or Cityscapes gtFine. Name the file."
    )


def _choose(files: list[Path], folder: Path, asked: str | None, split: str) -> Path:
    files = sorted(file for file in files if not file.name.startswith("."))
    if len(files) == 1 and not asked:
        return files[0]
    for word in _SPLIT_SPELLINGS.get(split, (split,)):
        fitting = [f for f in files if re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", str(f.relative_to(folder)))]
        if len(fitting) == 1:
            return fitting[0]
    names = some((str(file.relative_to(folder)) for file in files), 6) or "no splits"
    raise SurgeryError(f"{folder} has no single {split} split (it has {names}). Name the file, or pass --split.")
