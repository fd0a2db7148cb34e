"""Where a command's output goes."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from weightsurgery.engine.permissions import Access
from weightsurgery.engine.staging import Destination
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.earlier_model import is_standard_weights, model_files
from weightsurgery.model.loaded_files import WEIGHT_SUFFIXES
from weightsurgery.options import PathLike

_ADAPTER = "adapter_model.safetensors"


class ModelFolder(Destination):
    """A folder for a model. Replacing it drops the old model's files, and one that holds no model is refused."""

    def require_replaceable(self) -> None:
        if not model_files(self.path):
            raise SurgeryError(
                f"{self.path} is a folder that holds no model, so even --force leaves it alone. Choose another -o."
            )
        super().require_replaceable()

    def earlier_files(self, folder: Path, new: Sequence[str]) -> set[str]:
        return model_files(folder)

    def in_order(self, names: Iterable[str]) -> list[str]:
        """The main weights enter last and leave first, so that a folder which is half replaced does not load."""
        return sorted(names, key=lambda name: (is_standard_weights(name), "/" not in name, name != _ADAPTER, name))

    def limits(self, names: Sequence[str]) -> list[frozenset[Access]]:
        """Weights are made from the inputs' weights, and a side file from those of its name.

        Residuals and adapters hold side files inside them, so they count as a source of each.
        """
        files, folders = self.inputs.files, self.inputs.folders
        bundles = [path for path in files if path.name == _ADAPTER or folders.isdisjoint(path.parents)]
        of_weights = self.inputs.limits([*bundles, *(path for path in files if _holds_weights(path.name))])
        of_all = self.inputs.limits(files)

        def of(name: str) -> frozenset[Access]:
            if name == _ADAPTER:
                return of_all
            if _holds_weights(name):
                return of_weights
            originals = [folder / name for folder in folders if folder / name in files]
            return self.inputs.limits([*originals, *bundles]) if originals else of_all

        return list(map(of, names))


def _holds_weights(name: str) -> bool:
    return name.removesuffix(".index.json").endswith(WEIGHT_SUFFIXES)


def user_path(given: PathLike) -> Path:
    """A path with `~` or `~user` expanded. An unknown user is refused, unless a folder really has that name."""
    path = Path(given)
    try:
        return path.expanduser()
    except RuntimeError:
        if os.path.lexists(path.parts[0]):
            return path
        name = path.parts[0][1:]
        raise SurgeryError(
            f"{path} names the home of a user {name!r}, who is unknown. Did you mean ~/{name}?"
        ) from None


def destination(out: PathLike, inputs: Iterable[Path], *, is_folder: bool = False, force: bool) -> Destination:
    """The place for a safetensors file or a model folder, checked."""
    if not os.fspath(out):
        raise SurgeryError("-o is empty. Name the output.")
    path = user_path(out)
    if path.suffix in WEIGHT_SUFFIXES and (is_folder or path.suffix != ".safetensors"):
        form = "a folder with its side files: drop the suffix" if is_folder else "a safetensors file: use that suffix"
        raise SurgeryError(f"{path} would be misnamed. The output is {form}.")
    return (ModelFolder if is_folder else Destination)(path, is_folder, force).check(inputs)
