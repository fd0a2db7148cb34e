"""Data sets in fog and at night."""

import json

import numpy as np
import pytest

from tests.trainers.scenes import draw_scenes
from trainers.data.images import decode
from trainers.data.open import open_dataset


@pytest.mark.parametrize(("kind", "figure"), [("fog", np.std), ("night", np.mean)])
def test_a_shift_keeps_the_boxes_and_grows_with_its_strength(cli, kind, figure):
    source = open_dataset(draw_scenes("data", 4))
    for strength in ("0.3", "0.9"):
        cli(f"data shift data --{kind} --strength {strength} -o {strength}")
    sets = [source, open_dataset("0.3"), open_dataset("0.9/train.json")]
    figures = [figure(np.asarray(decode(each.pictures[0]))) for each in sets]
    assert figures == sorted(figures, reverse=True) and [p.boxes for p in sets[2].pictures] == [
        p.boxes for p in source.pictures
    ]
    assert json.loads(cli("data stats 0.9 --json").stdout)["classes"]["car"]["boxes"] == 3
    assert "input" in cli(f"data shift data --{kind} --force -o data", fails=True)
