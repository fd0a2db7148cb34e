"""Cityscapes' boxes against pycocotools' boxes of the visible pixels."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from tests.trainers.data.builders import put
from trainers.data.open import open_dataset

# In the order of drawing: the label, its value in the mask, and its first and last column and row.
SCENE = [
    ("car", 26000, 10, 50, 10, 30),
    ("car", 26001, 40, 70, 5, 35),
    ("person", 24000, 80, 84, 10, 20),
    ("vegetation", 21, 75, 90, 0, 25),
    ("bicyclegroup", 33, 0, 20, 40, 49),
    ("caravan", 29000, 15, 30, 38, 49),
]


@pytest.mark.parametrize("source", ["polygons", "mask"])
def test_a_box_holds_only_what_is_visible(source):
    def polygon(label, left, right, top, bottom):
        return {"label": label, "polygon": [[left, top], [right, top], [right, bottom], [left, bottom]]}

    mask, stem = np.zeros((50, 100), np.uint16), "cs/gtFine/val/ulm/ulm_1_gtFine"
    for _, value, left, right, top, bottom in SCENE:
        mask[top : bottom + 1, left : right + 1] = value
    objects = [polygon(label, *edges) for label, _, *edges in SCENE]
    objects += [polygon("license plate", 10, 15, 10, 30), polygon("bus", 0, 99, 0, 49) | {"deleted": 1}]
    document = {"imgWidth": 100, "imgHeight": 50, "objects": objects if source == "polygons" else []}
    put(f"{stem}_polygons.json", json.dumps(document)), put("cs/leftImg8bit/val/ulm/ulm_1_leftImg8bit.png")
    if source == "mask":
        Image.fromarray(mask).save(f"{stem}_instanceIds.png")
    expected = []
    for name, value in (("bicycle", 33), ("car", 26000), ("car", 26001)):
        x, y, width, height = coco_mask.toBbox(coco_mask.encode(np.asfortranarray(mask == value, np.uint8)))
        expected.append((name, (x, y, x + width, y + height), value < 1000))
    assert [(box.label, box.corners, box.crowd) for box in open_dataset("cs", "val").pictures[0].boxes] == expected
