"""Annotation formats and image files, as they come."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.trainers.data.builders import boxes_of, put
from tests.trainers.scenes import draw_scenes
from trainers.data.images import decode
from trainers.data.open import open_dataset
from weightsurgery import SurgeryError


def test_yolo():
    put("set/data.yaml", "path: /somewhere/else\ntrain: ../train/images\nval: val/images\nnames: {0: car, 1: Bus}")
    put("set/train/images/a.jpg"), put("set/train/images/empty.jpg"), put("set/val/images/b.jpg")
    put("set/val/labels/b.txt", "")
    put("set/train/labels/a.txt", "\ufeff1 0.5 0.5 0.2 0.4\r\n\r\n0 0.1 0.2 0.3 0.2 0.3 0.6\r\n")
    data = open_dataset("set")
    assert boxes_of(data) == [("a.jpg", "Bus", (40, 15, 60, 35), False), ("a.jpg", "car", (10, 10, 30, 30), False)]
    assert len(data.pictures) == 2 and open_dataset("set", purpose="val").pictures[0].path.name == "b.jpg"
    for content, words in (
        ("7 0.5 0.5 0.2 0.4", "class 7"),
        ("0 50 25 20 20", "not pixels"),
        ("0 0,5 0,5", "not lines of"),
    ):
        put("set/train/labels/a.txt", content)
        with pytest.raises(SurgeryError, match=words):
            open_dataset("set/data.yaml")


def test_pascal_voc():
    def item(name, difficult):
        box = "<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>"
        return f"<object><name>{name}</name><difficult>{difficult}</difficult>{box}</object>"

    for stem, items in (("a", item("bus", 0) + item("Bus", 1)), ("b", "")):
        put(
            f"voc/Annotations/{stem}.xml",
            f"<annotation><size><width>100</width><height>50</height></size>{items}</annotation>",
        )
        put(f"voc/JPEGImages/{stem}.jpg")
    put("voc/ImageSets/Main/trainval.txt", "a\nb\n"), put("voc/ImageSets/Main/test.txt", "b\n")
    data = open_dataset("voc")
    assert (
        boxes_of(data) == [("a.jpg", "Bus", (10, 5, 30, 40), crowd) for crowd in (False, True)]
        and len(data.classes) == 1
    )
    assert len(open_dataset("voc", "test").pictures) == len(open_dataset("voc/ImageSets/Main/test.txt").pictures) == 1


def test_label_files_may_have_suffixes_in_capitals():
    box = "<bndbox><xmin>41</xmin><ymin>16</ymin><xmax>60</xmax><ymax>35</ymax></bndbox>"
    put("voc/a.XML", f"<annotation><object><name>car</name>{box}</object></annotation>"), put("voc/a.JPG")
    put("yolo/data.yaml", "train: images\nnames: [car]")
    put("yolo/images/a.JPG"), put("yolo/labels/a.TXT", "0 .5 .5 .2 .4")
    for folder in ("voc", "yolo"):
        assert boxes_of(open_dataset(folder)) == [("a.JPG", "car", (40, 15, 60, 35), False)]


def test_cityscapes_and_its_fog():
    objects = [{"label": label, "polygon": [[-3, 5], [30, 8], [20, 40]]} for label in ("road", "bus")]
    put(
        "cs/gtFine/val/ulm/ulm_1_gtFine_polygons.json",
        json.dumps({"imgWidth": 100, "imgHeight": 50, "objects": objects}),
    )
    put("cs/leftImg8bit/val/ulm/ulm_1_leftImg8bit.png")
    for beta in ("0.01", "0.02"):
        put(f"cs/leftImg8bit_foggy/val/ulm/ulm_1_leftImg8bit_foggy_beta_{beta}.png")
    assert [box[1] for box in boxes_of(open_dataset("cs", "val"))] == ["bus"]
    for split, beta in (("val", "0.02"), ("val@0.01", "0.01")):
        assert open_dataset("cs/leftImg8bit_foggy", split).pictures[0].path.name.endswith(f"beta_{beta}.png")


def test_grey_transparent_deep_and_rotated_images():
    upright = np.zeros((40, 60), np.uint8)
    upright[:20, :30] = 200
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Path("images").mkdir()
    Image.fromarray(upright).save("images/grey.png"), Image.fromarray(upright).convert("RGBA").save("images/rgba.png")
    Image.fromarray(upright.astype(np.uint16) * 257).save("images/deep.png")
    Image.fromarray(np.rot90(upright)).save("images/turned.jpg", exif=exif)
    Image.fromarray(upright).save("images/labelled-unturned.jpg", exif=exif)
    images = [{"id": path.name, "file_name": path.name, "width": 60, "height": 40} for path in Path("images").iterdir()]
    put("a.json", json.dumps({"images": images, "annotations": [], "categories": []}))
    for picture in open_dataset("a.json").pictures:
        assert np.abs(np.asarray(decode(picture)) - upright[..., None].astype(float)).mean() < 3, picture.path


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["images"][1].update(file_name="lost.png"), "lost.png is missing"),
        (lambda d: d["images"][1].update(width=960), "drawn on a 960"),
        (lambda d: d["images"][1].update(id=100), "same id"),
        (lambda d: d["annotations"][2].update(category_id=4), "category 4"),
        (lambda d: d["annotations"][2].update(bbox=[1, 2, 3]), "annotations.2.bbox"),
        (lambda d: d.pop("categories"), "categories"),
    ],
)
def test_coco_faults_are_named(cli, change, words):
    path = draw_scenes("data", 3)
    document = json.loads(path.read_text())
    change(document), path.write_text(json.dumps(document))
    assert words in cli("data stats data", fails=True)
