"""Where a surgery's output goes."""

import os
from collections.abc import Iterable
from pathlib import Path

from weightsurgery.checkpoint.folder import WEIGHT_SUFFIXES
from weightsurgery.checkpoint.locate import PathLike
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.staging import Destination
from weightsurgery.errors import SurgeryError


def destination(
    out: PathLike | None, stem: str, target: Checkpoint, inputs: Iterable[Path], *, is_folder: bool = False, force: bool
) -> Destination | None:
    """Where the output goes, checked; None for a result in memory."""
    if out is None and target.form in ("numpy", "torch") and not is_folder:
        return None
    if out is not None and not os.fspath(out):
        raise SurgeryError("-o is empty. Name the output.")
    path = Path(out).expanduser() if out is not None else Path(stem + ("" if is_folder else ".safetensors"))
    if path.suffix in WEIGHT_SUFFIXES and (is_folder or path.suffix != ".safetensors"):
        form = "a folder with its side files: drop the suffix" if is_folder else "a safetensors file: use that suffix"
        raise SurgeryError(f"{path} would be misnamed. The output is {form}.")
    return Destination(path, is_folder, force).check(inputs)
