"""SAMO's checkpoint: what it says about its detector, giving it expert units, and writing it."""

from dataclasses import replace

from weightsurgery.documents import Document
from weightsurgery.engine.staging import Destination
from weightsurgery.formats.samo import write_detector
from weightsurgery.model.families.samo import KEY, STAGES, Architecture, Interval, Units, architecture_of, gate_layers
from weightsurgery.model.model import Model
from weightsurgery.ops.experts import expanded
from weightsurgery.tensors.arrays import StateDict, wrap_all

__all__ = [
    "STAGES",
    "Architecture",
    "Interval",
    "Units",
    "architecture_of",
    "expanded",
    "gate_layers",
    "is_samo",
    "save_detector",
]


def is_samo(model: Model) -> bool:
    """Whether it is a detector from `ws train source` or `ws train samo`."""
    return KEY in model.metadata


def save_detector(state: StateDict, architecture: Architecture, record: Document, destination: Destination) -> None:
    """Write a trained detector's state dict, with its description and the record of how it was made."""
    tensors, _ = wrap_all(state, "the trained detector")
    with replace(destination, precious=True).staged() as draft:
        write_detector(draft, tensors, architecture, record)
