"""Whatever a YAML file holds, it is read or explained."""

from pathlib import Path

import pytest

from weightsurgery import SurgeryError
from weightsurgery.formats.yaml_file import read_yaml


@pytest.mark.parametrize(
    "value",
    [
        *("!!bool x", "!!int ''", "!!int x", "!!float ''", "!!float [1]", "!!map x", "!!map [1]", "!!seq x"),
        *("!!set {a}", "!!binary eA==", "!!pairs [a: 1]", "!!timestamp [1]", "!own x", "{[1]: 2}", "0x_"),
        r'"\UFFFFFFFF"',
    ],
)
def test_a_value_that_does_not_fit_its_tag_is_refused(value):
    Path("recipe.yml").write_text(f"a: {value}\n")
    with pytest.raises(SurgeryError, match=r"recipe\.yml is not valid YAML"):
        read_yaml(Path("recipe.yml"))


def test_a_name_that_looks_like_a_date_stays_text():
    Path("recipe.yml").write_text("model: 2025-01-31\nother: &x {a: 2025-13-45}\nmerged: {<<: *x}\n")
    inner = {"a": "2025-13-45"}
    assert read_yaml(Path("recipe.yml")) == {"model": "2025-01-31", "other": inner, "merged": inner}
