"""YOLO's kinds of label line, which all stand for the same box here."""

import pytest

from tests.trainers.data.builders import boxes_of, put
from trainers.data.open import open_dataset
from weightsurgery import SurgeryError

BOX, CORNERS = "0 .5 .5 .2 .4", (40, 15, 60, 35)
DIAMOND = "0 .4 .5 .5 .3 .6 .5 .5 .7"


def read(lines, settings="names: [car]"):
    put("set/data.yaml", f"train: images\n{settings}"), put("set/images/a.jpg"), put("set/labels/a.txt", lines)
    return open_dataset("set")


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        (f"{BOX} .45 .45 .55 .55", "kpt_shape: [2, 2]"),
        (f"{BOX} .45 .45 1 0 0 0\n{BOX}", "kpt_shape: [2, 3]"),
        (f"{BOX} .45 .45 .98 .55 .55 .97 .9", "kpt_shape: [2, 3]"),
        (f"{BOX} .45 .45 2 0 0 0", ""),
        (BOX + " .5 .5 2" * 17, ""),
        (f"{BOX} .9", ""),
        (f"{BOX} .9 1\n{BOX} .8 2", ""),
        (DIAMOND, ""),
        (f"{DIAMOND} .9", ""),
        (f"{DIAMOND} .5 .6\n{DIAMOND}\n{BOX}", ""),
        (f"{DIAMOND} .5 .6 .99\n{DIAMOND} .01", ""),
        (f"{DIAMOND} .5 .6", "task: segment"),
    ],
)
def test_each_kind_of_line_gives_its_box(lines, settings):
    data = read(lines, f"names: [car]\n{settings}")
    assert boxes_of(data) == [("a.jpg", "car", CORNERS, False)] * len(lines.splitlines())


@pytest.mark.parametrize(
    ("lines", "settings", "words"),
    [
        (f"{BOX} .45 .45 .55 .58", "names: [car]", "Add `kpt_shape"),
        (f"{BOX} .45 .45 1 .55 .55 1", "names: [car]", "Add `kpt_shape"),
        (f"{BOX} .45 .45 .98 .55 .55 .97", "names: [car]", "Add `kpt_shape"),
        (f"{BOX} .45 .45", "names: [car]\nkpt_shape: [2, 3]", "Line 1 of .* has 6 numbers"),
        (BOX, "names: [car]\nkpt_shape: 17", "kpt_shape 17"),
        (f"{DIAMOND}\n{DIAMOND} .5", "names: [car]", "Line 2 of .* has 9 numbers"),
        ("0 .5 nan .2 .4", "names: [car]", "outside 0 to 1"),
        (BOX, "names: [yes, no]", "in quotes"),
        (BOX, "names: [car bus]\nnc: 2", "`nc` is 2"),
    ],
)
def test_what_cannot_be_known_is_refused(lines, settings, words):
    with pytest.raises(SurgeryError, match=words):
        read(lines, settings)


def test_classes_keep_their_numbers():
    assert read(BOX, "names: {5: bus, 0: car}").classes == {"car": 0, "bus": 5}


def test_labels_that_lie_elsewhere_are_not_taken_for_background():
    put("set/data.yaml", "train: images\nnames: [car]"), put("set/images/a.jpg"), put("set/labelTxt/a.txt", BOX)
    with pytest.raises(SurgeryError, match="no label file"):
        open_dataset("set")
