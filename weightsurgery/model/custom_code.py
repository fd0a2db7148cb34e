"""The files that a model's own code needs. The code is parsed, and never run."""

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator

_FILE = re.compile(r"\w[\w./-]*\.\w+")
# Code mentions such files for many reasons, and they may hold keys or data. It has to declare them, as tokenizers do.
_TEXT = (".json", ".jsonl", ".txt", ".md", ".csv", ".tsv", ".yaml", ".yml", ".toml", ".ini", ".env", ".log", ".py")
_DECLARATION = re.compile(r"files_names$|^(\w+_)?config_name$", re.I)


def files_used_by(code: bytes) -> Iterator[str]:
    """Relative to the code's folder. Many of them do not exist."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in (node for each in statements if not _runs_only_as_script(each) for node in ast.walk(each)):
        match node:
            case ast.ImportFrom(level=1):
                yield from _imported(node)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield from (each for inner in ast.walk(node) for each in _named(inner) if _DECLARATION.search(name))
            case _:
                yield from (name for name in _named(node) if not name.endswith(_TEXT))


def _runs_only_as_script(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _imported(node: ast.ImportFrom) -> Iterator[str]:
    parts = node.module.split(".") if node.module else []
    yield from (posixpath.join(*parts[:count], "__init__.py") for count in range(1, len(parts) + 1))
    yield from (posixpath.join(*parts, f"{alias.name}.py") for alias in node.names)
    yield "/".join(parts) + ".py"


def _named(node: ast.AST) -> list[str]:
    """The file that a string spells, or the strings in a call such as os.path.join's."""
    parts = node.args if isinstance(node, ast.Call) else [node]
    path = "/".join(part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str))
    return [path.removeprefix("./")] if _FILE.fullmatch(path.removeprefix("./")) else []
