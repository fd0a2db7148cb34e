"""The one exception that a user's mistake raises, and the pieces of its messages."""

import difflib
import importlib
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType

_SHOWN = 20


class SurgeryError(Exception):
    """The inputs or options cannot be used. The message gives subject, finding and remedy."""


class UnknownOptionError(SurgeryError, TypeError):
    """A function was given a keyword that it would not honour."""


def refuse_all(problems: Sequence[str]) -> None:
    """Raise one error for all of `problems`, if there are any."""
    if len(problems) == 1:
        raise SurgeryError(problems[0])
    if problems:
        rest = [f"... and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
        raise SurgeryError("\n  ".join([f"{len(problems)} problems:", *problems[:_SHOWN], *rest]))


def refuse_newer(subject: str, kind: str, version: object, newest: int) -> None:
    if type(version) is int and version > newest:
        raise SurgeryError(f"{subject} has {kind} format {version}; this release reads up to {newest}. Upgrade it.")


def nearest(word: str, known: Iterable[str], count: int = 2) -> str:
    """The entries of `known` most like `word`, for a message."""
    return ", ".join(difflib.get_close_matches(word, list(known), count, cutoff=0)) or "none"


def unknown_keys(given: Iterable[object], known: Iterable[str], where: str) -> list[str]:
    valid = list(known)
    return [
        f"{where} has the unknown key {key!r}. The nearest valid one is {nearest(str(key), valid, 1)}."
        for key in given
        if key not in valid
    ]


def some(names: Iterable[str], count: int = 3) -> str:
    """The first few of `names`, for a message."""
    listed = list(names)
    return ", ".join(listed[:count]) + (f" and {len(listed) - count} more" if len(listed) > count else "")


def require_posix() -> None:
    """Files are read and written with POSIX calls, which Windows lacks."""
    if sys.platform == "win32":
        raise SurgeryError(
            "weightsurgery does not run on Windows itself. Run `wsl --install`, and install and use it inside WSL."
        )


def need(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SurgeryError(
            f"{purpose} needs {module}. In weightsurgery's folder, run: pip install '.[{extra}]'"
        ) from None


def quantized(subject: str, scheme: str) -> SurgeryError:
    return SurgeryError(
        f"{subject} is quantized ({scheme}), and arithmetic on quantized weights is meaningless. "
        "Use the model's unquantized safetensors release, and quantize the result afterwards."
    )
