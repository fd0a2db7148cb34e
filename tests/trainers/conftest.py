"""Tiny detectors and their data, made once."""

import pytest

from tests.trainers.builders import DETECTOR_KINDS
from tests.trainers.scenes import draw_scenes, save_tiny


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abra")
    return {"data": draw_scenes(folder / "day")} | {kind: save_tiny(kind, folder / kind) for kind in DETECTOR_KINDS}
