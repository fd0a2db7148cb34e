"""The SAMO paper's recipes, on stand-in data."""

from pathlib import Path

import pytest

from tests.trainers.builders import EAGER, EXAMPLES, SMALL
from trainers.recipes import DataSpec
from trainers.samo import protocol
from trainers.samo.adapt import SamoSettings


@pytest.mark.parametrize("recipe", ["cityscapes_foggy", "sim10k_cityscapes", "voc_watercolor"])
def test_the_example_recipes_are_valid(recipe):
    stated = protocol.Recipe.resolve(EXAMPLES / f"samo_{recipe}.yml")
    assert SamoSettings.resolve(**stated.stage_2).experts == 2 and stated.classes


def test_the_protocol_runs(made):
    domain = protocol.Domain(train=[DataSpec(data=made["data"])], test=DataSpec(data=made["data"], span=(0, 2)))
    recipe = protocol.Recipe(
        source=domain, target=domain, classes=["car"], seeds=[0], margins=[0], stage_1=SMALL, stage_2=EAGER
    )
    assert len(protocol.run(recipe, Path(), Path("work")).splitlines()) == 2 + 9
