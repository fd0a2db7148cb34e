"""Image files: finding them, checking them against their annotations, and decoding them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trainers.data.dataset import Picture
from weightsurgery import SurgeryError
from weightsurgery.toolkit import PathLike, refuse_all

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
_QUARTER_TURNS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""


def images_under(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def find_pictures(places: Iterable[PathLike]) -> list[Picture]:
    """The pictures in these files and folders. Nothing but images is read."""
    paths = []
    for place in map(Path, places):
        found = images_under(place) if place.is_dir() else [place]
        if not found:
            raise SurgeryError(f"{place} holds no images ({', '.join(SUFFIXES)}).")
        paths += found
    return with_true_sizes([Picture(path, index, 0, 0) for index, path in enumerate(paths, 1)])


def relative_names(pictures: Sequence[Picture]) -> list[str]:
    """Each picture's path from the folder that holds them all. Symlinks keep their own names."""
    paths = [Path(os.path.abspath(picture.path)) for picture in pictures]  # noqa: PTH100
    root = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(root).as_posix() for path in paths]


def with_true_sizes(pictures: Sequence[Picture]) -> list[Picture]:
    """The pictures with their true sizes (0 is unknown), from the files' headers. All faults are reported together."""
    result, problems = [], []
    for picture in pictures:
        try:
            with Image.open(picture.path) as image:
                stored = image.size
                # A PNG decodes itself to look for EXIF data that its header did not bring.
                exif_is_cheap = image.format != "PNG" or "exif" in image.info
                is_sideways = exif_is_cheap and image.getexif().get(ExifTags.Base.Orientation, 1) in _QUARTER_TURNS
                shown = stored[::-1] if is_sideways else stored
        except FileNotFoundError:
            problems.append(f"The image {picture.path} is missing. Restore it, or take it out of the annotations.")
            continue
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            problems.append(f"{picture.path} cannot be read as an image ({error}).")
            continue
        stated = (picture.width, picture.height) if picture.width and picture.height else shown
        if stated not in (shown, stored):
            problems.append(
                f"{picture.path} is {shown[0]}×{shown[1]}, but its boxes were drawn on a "
                f"{stated[0]}×{stated[1]} image. "
                "Use the original images, or rescale the annotations."
            )
        result.append(replace(picture, width=stated[0], height=stated[1], upright=stated == shown))
    refuse_all(problems)
    return result


def decode(picture: Picture) -> Image.Image:
    """The image in RGB, turned as its boxes are. Transparent parts are white."""
    try:
        with Image.open(picture.path) as file:
            image = ImageOps.exif_transpose(file) if picture.upright else file.copy()
    except OSError as error:
        raise SurgeryError(f"{picture.path} cannot be decoded ({error}). Replace it, or take it out.") from None
    if image.mode.startswith("I"):  # Pillow clips 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resized_size(width: int, height: int, short: int, long: int) -> tuple[int, int]:
    """The size with this short side, or smaller if the long side would pass `long`."""
    factor = min(short / min(width, height), long / max(width, height))
    return max(1, round(width * factor)), max(1, round(height * factor))
