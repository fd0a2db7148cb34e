"""YAML files that people write: recipes and training configs."""

from pathlib import Path
from typing import Any

import yaml

from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.folder import read_small

_LARGEST = 4_000_000
_MOST_VALUES = 500_000


class _Loader(yaml.SafeLoader):
    """Reads the kinds of value that JSON has. What looks like a date, such as a folder's name, stays text."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if kind == "timestamp":
            return self.construct_scalar(node)  # type: ignore[arg-type]
        if kind in ("binary", "set", "omap", "pairs"):
            raise yaml.MarkedYAMLError(problem=f"no setting takes a !!{kind}", problem_mark=node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (LookupError, ValueError, TypeError, ArithmeticError):  # PyYAML trusts a value to fit its tag.
            raise yaml.MarkedYAMLError(problem=f"the value is no !!{kind}", problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.Node, deep: bool = False) -> Any:
        """YAML would keep the last of two equal keys without a word."""
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="the value is no !!map", problem_mark=node.start_mark)
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Document:
    data = read_small(path, _LARGEST)
    try:
        found = [document for document in yaml.load_all(data, _Loader) if document is not None]
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        finding = f"line {mark.line + 1}: {problem}" if mark else " ".join(str(error).split())
        hint = " It has no-break spaces: retype them as spaces." if b"\xc2\xa0" in data else ""
        raise SurgeryError(f"{path} is not valid YAML in UTF-8 ({finding}).{hint}") from None
    if len(found) != 1 or not isinstance(found[0], dict):
        raise SurgeryError(f"{path} must hold one YAML document of `key: value` lines.")
    pending, count = [found[0]], 0
    while pending:  # Aliases can make a small file stand for an endless document.
        value = pending.pop()
        children = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
        pending += children
        if (count := count + len(children)) > _MOST_VALUES:
            raise SurgeryError(f"{path} expands to more than {_MOST_VALUES:,} values, which is past the limit.")
    return found[0]
