"""Small files of a data set, and its boxes in a form to compare."""

from pathlib import Path

import pytest
from PIL import Image


def boxes_of(data):
    return [
        (p.path.name, box.label, pytest.approx(box.corners, abs=1e-3), box.crowd)
        for p in data.pictures
        for box in p.boxes
    ]


def put(path, content=None):
    """Writes the text, or without one an image of 100 × 50 pixels."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if content is not None else Image.new("RGB", (100, 50)).save(path)
