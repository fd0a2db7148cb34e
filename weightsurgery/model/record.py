"""What an output says about how it was made."""

from collections.abc import Mapping

from weightsurgery.documents import Document
from weightsurgery.version import __version__

RECORD_KEY = "weightsurgery"
"""The metadata key that holds the record."""
FILES_KEY = "weightsurgery/files"
"""The metadata key that lists a folder's files, so that replacing the model later spares all others."""


def record(operation: str, options: Document, inputs: Mapping[str, Document]) -> Document:
    return {"version": __version__, "operation": operation, "options": options, "inputs": dict(inputs)}
