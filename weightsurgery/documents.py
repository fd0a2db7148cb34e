"""JSON documents in side files and metadata."""

import json
from typing import Any

from weightsurgery.errors import SurgeryError

Document = dict[str, Any]
_DEEPEST = 64


def parse(text: bytes | str, subject: str, *, check_depth: bool = True) -> Document:
    """The JSON object in `text`; `subject` names it in errors."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SurgeryError(f"{subject} is not valid JSON ({error}). Fetch or save it again.") from None
    if not isinstance(document, dict):
        raise SurgeryError(f"{subject} must hold a JSON object. Fetch or save it again.")
    level: list[Any] = [document] if check_depth else []
    for _ in range(_DEEPEST):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise SurgeryError(f"{subject} is nested more than {_DEEPEST} levels deep, which is past the limit.")
    return document


def readable(document: Document) -> bytes:
    """A document as a file that people read."""
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def compact(document: Document) -> str:
    """A document as header metadata."""
    return json.dumps(document, separators=(",", ":"))


def edited(original: bytes, document: Document) -> bytes:
    """A JSON file's new contents, which are its old bytes if nothing changed."""
    return original if parse(original, "A side file") == document else readable(document)
