"""The ABRA paper's recipes, on stand-in data."""

from pathlib import Path

import pytest

from tests.trainers.builders import EXAMPLES
from trainers.abra import protocol


@pytest.mark.parametrize("recipe", ["cityscapes_foggy", "sdgod"])
def test_the_example_recipes_run(made, recipe):
    stated = protocol.Recipe.resolve(EXAMPLES / f"{recipe}.yml")
    spec, short = protocol.DataSpec(data=made["data"]), {"max_steps": 1}
    small = {
        "model": str(made["detr"]),
        "source": spec,
        "classes": ["Bus"],
        "seeds": [0],
        "prompts": {},
        "shots": stated.shots[:1],
    }
    small |= {"targets": {"fog": protocol.Domain(train=spec, test=spec)}, "domain_expert": short, "class_expert": short}
    table = protocol.run(stated.model_copy(update=small), Path(), Path("work"))
    assert (
        "| Teleport, then FDA |" in table
        and protocol.run(stated.model_copy(update=small), Path(), Path("work")) == table
    )
