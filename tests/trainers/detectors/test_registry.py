"""A new detector is one file."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from trainers import detectors
from trainers.detectors.registry import all_detectors

NEW_DETECTOR = """
from dataclasses import replace

from trainers.detectors.detr import Detr


class Renamed(Detr):
    model_types = ("renamed",)

    @classmethod
    def build_model(cls, checkpoint):
        config = checkpoint.files["config.json"].replace(b'"renamed"', b'"detr"')
        return super().build_model(replace(checkpoint, files={"config.json": config}))


DETECTOR = Renamed
"""


@pytest.fixture
def add_detector(tmp_path, monkeypatch):
    def add():
        (tmp_path / "more").mkdir()
        (tmp_path / "more" / "renamed.py").write_text(NEW_DETECTOR)
        monkeypatch.setattr(detectors, "__path__", [*detectors.__path__, str(tmp_path / "more")])
        all_detectors.cache_clear()

    yield add
    sys.modules.pop("trainers.detectors.renamed", None)
    all_detectors.cache_clear()


def test_a_new_file_is_a_new_detector(cli, made, add_detector):
    config = Path(shutil.copytree(made["detr"], "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "renamed"}))
    assert "The detectors are: detr, grounding-dino" in cli("eval --model model --data", made["data"], fails=True)
    add_detector()
    assert "AP50" in cli("eval --model model --data", made["data"]).stdout
    cli("train domain --model model --max-steps 1 -o day --data", made["data"])
    assert "AP50" in cli("eval --model day --class object --data", made["data"]).stdout
