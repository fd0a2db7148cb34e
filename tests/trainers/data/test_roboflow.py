"""Roboflow's exports of one data set, which must all read the same."""

import json

import pytest

from tests.trainers.data.builders import boxes_of, put
from trainers.data.open import open_dataset
from weightsurgery import SurgeryError


def voc(split):
    box = "<bndbox><xmin>61</xmin><xmax>101</xmax><ymin>11</ymin><ymax>41</ymax></bndbox>"
    outline = "<polygon><x1>61</x1><y1>11</y1><x2>101</x2><y2>11</y2><x3>80</x3><y3>41</y3></polygon>"
    source = "<folder></folder><source><database>roboflow.com</database></source>"
    put(f"export/{split}/{split}.rf.1.jpg")
    put(
        f"export/{split}/{split}.rf.1.xml",
        f"<annotation>{source}<object><name>bike</name>{box}{outline}</object></annotation>",
    )


def coco(split):
    parent = {"id": 0, "name": "Bike", "supercategory": "none"}
    document = {
        "categories": [parent, {"id": 1, "name": "bike", "supercategory": "Bike"}],
        "images": [{"id": 0, "file_name": f"{split}.rf.1.jpg", "width": 100, "height": 50}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 1, "bbox": [60, 10, 40, 30]}],
    }
    put(f"export/{split}/{split}.rf.1.jpg"), put(f"export/{split}/_annotations.coco.json", json.dumps(document))


def yolo(split):
    put("export/data.yaml", "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['bike']")
    put(f"export/{split}/images/{split}.rf.1.jpg"), put(f"export/{split}/labels/{split}.rf.1.txt", "0 .8 .5 .4 .6")
    put(f"{split}/images/of-another-export.jpg")


@pytest.mark.parametrize(("export", "number"), [(voc, 1), (coco, 1), (yolo, 0)])
def test_each_export_gives_the_same_boxes(export, number):
    export("train"), export("valid")
    for choice, split in (({}, "train"), ({"purpose": "val"}, "valid"), ({"split": "valid"}, "valid")):
        data = open_dataset("export", **choice)
        assert boxes_of(data) == [(f"{split}.rf.1.jpg", "bike", (60, 10, 100, 40), False)]
        assert data.classes == {"bike": number}
    with pytest.raises(SurgeryError, match="--split"):
        open_dataset("export", "test")


def test_a_split_that_contradicts_the_file_is_refused():
    coco("train")
    assert open_dataset("export/train/_annotations.coco.json", "train").pictures
    with pytest.raises(SurgeryError, match="not named val"):
        open_dataset("export/train/_annotations.coco.json", "val")
