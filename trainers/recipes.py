"""What the papers' protocols share: naming data in a recipe, keeping finished results, and the table over seeds."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import click
import numpy as np

from trainers.config import Config
from trainers.data.dataset import Dataset
from trainers.data.open import open_dataset
from trainers.failures import memory_explained
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Destination, Document, documents


class DataSpec(Config, frozen=True):
    """A data set, or a part of one, as a recipe names it."""

    data: Path
    split: str | None = None
    half: Literal[0, 1] | None = None
    """One of two fixed, disjoint halves."""
    span: tuple[int, int] | None = None
    """The images from one place to another in a fixed shuffled order."""

    def open(self, root: Path) -> Dataset:
        whole = open_dataset(root / self.data, self.split)
        chosen = np.random.default_rng(0).permutation(len(whole.pictures))
        if self.span is not None:
            chosen = chosen[slice(*self.span)]
        if self.half is not None:
            chosen = chosen[self.half :: 2]
        return replace(whole, pictures=[whole.pictures[index] for index in sorted(chosen)])


class Workspace:
    """A folder of models and scores.

    What is already there is not made again, so a protocol resumes where it stopped.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def require_settings(self, name: str, settings: Document) -> None:
        """Refuse to build on results that other settings made."""
        if self.score(name, lambda: settings) != settings:
            raise SurgeryError(f"{self.folder} holds results of other settings ({name}.json). Choose another folder.")

    def model(self, name: str, make: Callable[..., object]) -> Path:
        """The path of a model, which `make(out=path)` writes if it is not there yet."""
        path = self.folder / name
        if not path.exists():
            make(out=path)
        return path

    def score(self, name: str, measure: Callable[[], Document]) -> Document:
        """A saved result, which `measure()` gives if it is not there yet."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            result = measure()
            with Destination(path, force=True).staged() as draft:
                draft.write_bytes(documents.readable(result))
        return documents.parse(path.read_bytes(), str(path))


def mean_and_std(values: Iterable[float]) -> str:
    """The mean and, over several seeds, the sample standard deviation."""
    listed = list(values)
    return f"{statistics.mean(listed):.1f}" + (f" ± {statistics.stdev(listed):.1f}" if len(listed) > 1 else "")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def command_for(kind: type[Config], run: Callable[[Any, Path, Path], str], help: str | None) -> click.Command:
    """The command that reads a recipe of this kind, and prints what `run(recipe, root, out)` returns."""

    @click.command(help=help)
    @click.argument("recipe", type=Path)
    @click.option("--root", type=Path, required=True, help="The folder that the recipe's data paths start from.")
    @click.option("-o", "--out", type=Path, required=True, help="The folder for models and scores.")
    def main(recipe: Path, root: Path, out: Path) -> None:
        try:
            with memory_explained(training=True):
                click.echo(run(kind.resolve(recipe), root, out))
        except SurgeryError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            finding = f"{error.filename or out}: {error.strerror or error}."
            raise click.ClickException(f"{finding} Mend that, and repeat the command: finished work is kept.") from None

    return main
