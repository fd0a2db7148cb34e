"""Tiny detectors and their data, made once."""

import pytest

from tests.trainers.builders import DETECTOR_KINDS
from tests.trainers.scenes import draw_scenes, save_tiny
from trainers import runtime


@pytest.fixture(scope="package", autouse=True)
def on_the_cpu():
    """The tests compare with exact float32 results on the CPU. One that means a GPU names it, as does a subprocess."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "best_device", lambda: "cpu")
        yield


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abra")
    return {"data": draw_scenes(folder / "day")} | {kind: save_tiny(kind, folder / kind) for kind in DETECTOR_KINDS}
