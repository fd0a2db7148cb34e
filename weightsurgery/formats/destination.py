"""Where a command's output goes."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from weightsurgery.engine.staging import Destination
from weightsurgery.errors import SurgeryError
from weightsurgery.formats import folder
from weightsurgery.options import PathLike


class ModelFolder(Destination):
    """A folder for a model. Replacing it drops the old model's files, and one that holds no model is refused."""

    def check(self, inputs: Iterable[Path] = ()) -> Self:
        super().check(inputs)
        names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        if names and not any(map(folder.is_weights, names)):
            raise SurgeryError(
                f"{self.path} is a folder that holds no model, so --force leaves it alone. Choose another -o."
            )
        return self

    def replaced_files(self, old: Path, new: Path) -> set[str]:
        """The files of the old model and of the new one."""
        names = {entry.name for entry in old.iterdir() if folder.is_model_part(entry.name)}
        with contextlib.suppress(SurgeryError):
            for index in old.glob("*.safetensors.index.json"):
                names |= {index.name, *folder.read_index(index).values()}
        return {
            *names,
            *folder.side_files(new)[0],
            *(path.name for path in new.glob("*.safetensors*")),
            *(path.relative_to(new).as_posix() for path in new.glob("*/*.safetensors")),
        }


def destination(out: PathLike, inputs: Iterable[Path], *, is_folder: bool = False, force: bool) -> Destination:
    """The place for a safetensors file or a model folder, checked."""
    if not os.fspath(out):
        raise SurgeryError("-o is empty. Name the output.")
    path = Path(out).expanduser()
    if path.suffix in folder.WEIGHT_SUFFIXES and (is_folder or path.suffix != ".safetensors"):
        form = "a folder with its side files: drop the suffix" if is_folder else "a safetensors file: use that suffix"
        raise SurgeryError(f"{path} would be misnamed. The output is {form}.")
    return (ModelFolder if is_folder else Destination)(path, is_folder, force).check(inputs)
