"""Writes a data set again in fog or at night."""

import os
import zlib
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from trainers.data import restyle
from trainers.data.dataset import Picture
from trainers.data.images import decode, relative_names
from trainers.data.open import DataLike, open_dataset
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Destination, PathLike, documents, one_of, run_in_threads


def shift(
    data: DataLike,
    kind: Literal["fog", "night"],
    *,
    out: PathLike,
    strength: float = 0.7,
    seed: int = 0,
    split: str | None = None,
    force: bool = False,
    progress: bool = False,
) -> Path:
    """Write `out/images` and COCO annotations beside them, whose path is returned."""
    one_of("kind", kind, "fog", "night")
    if not 0 < strength <= 2:
        raise SurgeryError(f"--strength must be above 0 and at most 2, not {strength}.")
    dataset = open_dataset(data, split)
    names = relative_names(dataset.pictures)
    annotations = dataset.path.name if dataset.path.suffix == ".json" else f"{split or 'annotations'}.json"
    destination = Destination(Path(out), is_folder=True, force=force).check(
        [dataset.path, *(picture.path for picture in dataset.pictures)]
    )

    def write(picture: Picture, name: str, folder: Path) -> None:
        rng = np.random.default_rng([seed, zlib.crc32(os.fsencode(picture.path.name))])
        image = restyle.restyled(decode(picture), partial(getattr(restyle, kind), strength=strength, rng=rng))
        image.info.clear()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name, quality=92, compress_level=1)

    with destination.staged() as draft:
        jobs = [
            (partial(write, picture, name, draft / "images"), 3 * picture.width * picture.height)
            for picture, name in zip(dataset.pictures, names, strict=True)
        ]
        run_in_threads(jobs, progress=progress)
        (draft / annotations).write_text(documents.compact(dataset.as_coco(names)))
    return Path(out) / annotations
