"""What the numbers after the class mean in YOLO's label lines. The lines themselves do not say.

    box                     x y width height
    pose                    x y width height, then x y or x y visibility for each keypoint
    segment, oriented box   x y for each corner

All are shares of the image. A detector's output adds a confidence to each line, and a tracker's an id after that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightsurgery import SurgeryError
from weightsurgery.toolkit import Document

Numbers = Sequence[float]
_BOX, _SMALLEST_POLYGON = 4, 6
# A polygon's first two corners often pass for a box around the others, but in this share of the lines they rarely do.
_SHARE_LIKE_POSES = 0.75


@dataclass(frozen=True)
class Layout:
    """How one data set's lines are read."""

    lengths: frozenset[int] = frozenset({_BOX, _BOX + 1})
    """A line with so many numbers starts with its box."""
    has_polygons: bool = False
    """Whether the other lines are polygons."""
    has_confidence: bool = False
    """Whether a confidence follows each polygon."""

    def corners(self, numbers: Numbers) -> tuple[float, float, float, float]:
        """Left, top, right and bottom, as shares of the image. A ValueError says what is wrong with the numbers."""
        coordinates = numbers[:-1] if self.has_confidence else numbers
        if len(numbers) in self.lengths:
            x, y, width, height = coordinates = numbers[:_BOX]
            if min(width, height) < 0:
                raise ValueError("has a negative width or height")
            xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
        elif self.has_polygons and len(coordinates) >= _SMALLEST_POLYGON and len(coordinates) % 2 == 0:
            xs, ys = list(coordinates[::2]), list(coordinates[1::2])
        else:
            expected = " or ".join(map(str, sorted(self.lengths))) + (", or a polygon's" if self.has_polygons else "")
            raise ValueError(f"has {len(numbers)} numbers after the class, where this data set takes {expected}")
        if not all(-0.5 <= value <= 1.5 for value in coordinates):
            raise ValueError("has coordinates far outside 0 to 1. YOLO's are shares of the image, not pixels")
        return min(xs), min(ys), max(xs), max(ys)


def layout_of(lines: Sequence[Numbers], settings: Document, path: Path) -> Layout:
    """The layout that the YAML file states, or else the one that all the lines show."""
    if (shape := settings.get("kpt_shape")) is not None:
        if not (isinstance(shape, list) and len(shape) == 2 and all(type(each) is int for each in shape)):
            raise SurgeryError(f"{path} has the kpt_shape {shape!r}. Give it as [keypoints, 2] or [keypoints, 3].")
        length = _BOX + shape[0] * shape[1]
        return Layout(frozenset({_BOX, length, length + 1}))
    long = [line for line in lines if len(line) >= _SMALLEST_POLYGON]
    lengths = frozenset(map(len, long))
    polygons = Layout(has_polygons=True, has_confidence=all(length % 2 for length in lengths))
    if len(lengths) != 1 or settings.get("task") in ("segment", "obb"):  # Poses all have one length.
        return polygons
    table = np.array(long)
    marks = _whole_number_columns(table)
    if marks is not None and marks.max() > 1:  # No coordinate is as large.
        return Layout(Layout().lengths | lengths)
    if marks is not None or (_may_be_poses(table) and not _are_oriented_boxes(table)):
        raise SurgeryError(
            f"The labels of {path} all have {table.shape[1]} numbers after the class, and read as boxes with keypoints "
            "or as polygons. Add `kpt_shape: [keypoints, 2 or 3]` to that file for poses, or `task: segment` for "
            "polygons."
        )
    return polygons


def _keypoints(table: np.ndarray, width: int) -> np.ndarray | None:
    """(lines, keypoints, width), if what follows the box divides so, with or without a confidence."""
    count, rest = divmod(table.shape[1] - _BOX, width)
    return table[:, _BOX : _BOX + count * width].reshape(len(table), count, width) if count and rest <= 1 else None


def _whole_number_columns(table: np.ndarray) -> np.ndarray | None:
    """The keypoints' visibilities or a tracker's ids, if the lines have whole numbers in those places."""
    if (points := _keypoints(table, 3)) is not None and np.isin(points[..., 2], (0, 1, 2)).all():
        return points[..., 2]
    last = table[:, -1]
    return last if table.shape[1] == _BOX + 2 and (last == last.round()).all() else None


def _may_be_poses(table: np.ndarray) -> bool:
    """Whether the lines mostly start with a box that lies in the image, and has most of the other points near it."""
    centres, sizes = table[:, None, :2], table[:, None, 2:_BOX]
    is_in_image = (np.abs(centres - 0.5) + sizes / 2 < 0.54).all((1, 2))
    for width in (2, 3):
        if (points := _keypoints(table, width)) is not None:
            is_near = (np.abs(points[..., :2] - centres) <= 0.75 * sizes).all(2)
            is_unlabelled = (points[..., :2] <= 0).all(2)
            if (is_in_image & ((is_near | is_unlabelled).mean(1) >= 0.5)).mean() >= _SHARE_LIKE_POSES:
                return True
    return False


def _are_oriented_boxes(table: np.ndarray) -> bool:
    """Whether the lines mostly are four corners whose diagonals halve each other. The image's edge may cut a few."""
    if table.shape[1] not in (8, 9):
        return False
    first, second, third, fourth = np.split(table[:, :8], 4, axis=1)
    return bool((np.abs(first + third - second - fourth).max(1) < 0.005).mean() > 0.5)
