"""A base detector and its adaptation, made once. They are large, so they are deleted afterwards."""

import shutil

import pytest

from tests.trainers.builders import EAGER, SMALL
from tests.trainers.scenes import draw_scenes
from trainers.samo.adapt import train_samo
from trainers.samo.source import train_source


@pytest.fixture(scope="package")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samo")
    data = draw_scenes(folder / "day", 4)
    base = train_source(data=data, out=folder / "base.safetensors", **SMALL).out
    samo = train_samo(base, images=data.parent / "images", out=folder / "samo.safetensors", **EAGER).out
    yield {"data": data, "base": base, "samo": samo}
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)
