"""Lists the side files that a residual, an adapter or a bank holds, whether or not a loader would read them."""

from pathlib import Path

from weightsurgery.formats.bank import SIDE, BankManifest
from weightsurgery.formats.checkpoint.reader import open_weights
from weightsurgery.formats.peft.config import CONFIG, SIDE_FILE
from weightsurgery.model.model import Model

_MOMENTS = ("before", "after")


def in_residual(file: Model) -> list[str]:
    """From the raw tensors, metadata and folder of a residual or adapter, since readers drop what they do not need."""
    names = {key.removeprefix(SIDE_FILE) for key in file.metadata if key.startswith(SIDE_FILE)}
    names |= {key.partition("/")[2] for key in file.tensors if key.partition("/")[0] in _MOMENTS}
    if file.paths and file.paths[0].is_dir():
        names |= _in_folder(file.paths[0]) - {CONFIG, file.paths[1].name}
    return sorted(names)


def _in_folder(folder: Path) -> set[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {name.as_posix() for name in names if name.parts[0] not in (".git", ".cache")}


def of_bank_source(bank: BankManifest) -> list[str]:
    """The files that a bank keeps of its source."""
    return sorted(open_weights(bank.folder / SIDE, "bank").tensors) if SIDE in bank.source["files"] else []
