"""COCO JSON."""

from pathlib import Path

import pydantic

from trainers.config import invalid
from trainers.data.dataset import Box, Dataset, Picture
from trainers.data.images import with_true_sizes
from weightsurgery.toolkit import documents, read_small, refuse_all

_LARGEST = 4_000_000_000


class _Image(pydantic.BaseModel, extra="allow"):
    id: int | str = pydantic.Field(union_mode="left_to_right")
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(pydantic.BaseModel, allow_inf_nan=False):
    image_id: int | str = pydantic.Field(union_mode="left_to_right")
    category_id: int
    bbox: tuple[float, float, pydantic.NonNegativeFloat, pydantic.NonNegativeFloat]
    iscrowd: bool | None = None
    area: float | None = None


class _Category(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: int
    name: str
    supercategory: object = None


class _File(pydantic.BaseModel):
    images: list[_Image] = pydantic.Field(min_length=1)
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path) -> Dataset:
    try:
        file = _File(**documents.parse(read_small(path, _LARGEST), str(path), check_depth=False))
    except pydantic.ValidationError as error:
        raise invalid(error, f"{path} is not a valid COCO file") from None
    names = {category.id: category.name for category in file.categories}
    boxes: dict[int | str, list[Box]] = {image.id: [] for image in file.images}
    problems = [
        f"{path} gives two {what} the same id."
        for what, listed, distinct in (("images", file.images, boxes), ("categories", file.categories, names))
        if len(listed) != len(distinct)
    ]
    for index, note in enumerate(file.annotations):
        if note.image_id in boxes and note.category_id in names:
            left, top, width, height = note.bbox
            corners = (left, top, left + width, top + height)
            boxes[note.image_id].append(Box(names[note.category_id], corners, bool(note.iscrowd), note.area))
        else:
            what = f"category {note.category_id}" if note.image_id in boxes else f"image {note.image_id!r}"
            problems.append(f"Annotation {index} of {path} refers to {what}, which the file does not list.")
    refuse_all(problems)
    files = [image.file_name.replace("\\", "/") for image in file.images]
    root = _image_folder(path, files[:20])
    pictures = [
        Picture(
            root / name,
            image.id,
            image.width or 0,
            image.height or 0,
            tuple(boxes[image.id]),
            extra=image.model_extra or {},
        )
        for image, name in zip(file.images, files, strict=True)
    ]
    return Dataset(path, _classes(file), with_true_sizes(pictures))


def _classes(file: _File) -> dict[str, int]:
    """Each class's id. Roboflow lists the classes' parent as a category too, often under the name of one of them."""
    used = {note.category_id for note in file.annotations}

    def is_only_a_parent(category: _Category) -> bool:
        has_children = any(other.supercategory == category.name for other in file.categories)
        return category.supercategory == "none" and category.id not in used and has_children

    return {category.name: category.id for category in file.categories if not is_only_a_parent(category)}


def _image_folder(path: Path, files: list[str]) -> Path:
    """`images/` beside the file, or one of the other places where COCO's own download and export tools put them."""
    here, split = path.parent, path.stem.rpartition("_")[2]
    above = here.absolute().parent
    places = [
        here / "images",
        here,
        here / "images" / split,
        here / split,
        above / split,
        above / "images" / split,
        above / "images",
    ]
    return max(places, key=lambda place: sum((place / name).is_file() for name in files))
