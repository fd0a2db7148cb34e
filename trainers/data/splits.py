"""Chooses a split by its name, in any of the usual spellings."""

import re
from pathlib import Path

from weightsurgery import SurgeryError
from weightsurgery.toolkit import some

_VALIDATION = ("val", "valid", "validation")


def spellings(split: str) -> list[str]:
    """The names that a split may go by, the given one first."""
    if split in _VALIDATION:
        return list(dict.fromkeys([split, *_VALIDATION]))
    return ["train", "trainval"] if split == "train" else [split]


def _has_word(name: str, word: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name, re.IGNORECASE))


def is_named_for(name: str, split: str) -> bool:
    return any(_has_word(name, word) for word in spellings(split))


def choose_split(places: list[Path], folder: Path, asked: str | None, split: str) -> Path:
    """The file or subfolder whose path within `folder` names the split. An only one will do, unless one was `asked`."""
    names = {str(place.relative_to(folder)): place for place in sorted(places) if not place.name.startswith(".")}
    if len(names) == 1 and not asked:
        return next(iter(names.values()))
    for word in spellings(split):
        fitting = [name for name in names if _has_word(name, word)]
        if len(fitting) == 1:
            return names[fitting[0]]
    found = some(names, 6) or "no splits"
    raise SurgeryError(f"{folder} has no single {split} split (it has {found}). Name the file, or pass --split.")
