"""Writes the SAMO checkpoint, format version 1. docs/formats.md is its specification."""

from collections.abc import Mapping
from pathlib import Path

from weightsurgery import documents
from weightsurgery.documents import Document
from weightsurgery.formats.safetensors.writer import write_file
from weightsurgery.model.families.samo import Architecture
from weightsurgery.model.record import RECORD_KEY
from weightsurgery.tensors.tensor import Tensor


def write_detector(path: Path, tensors: Mapping[str, Tensor], architecture: Architecture, made: Document) -> None:
    metadata = {"format": "pt", **architecture.metadata(), RECORD_KEY: documents.compact(made)}
    write_file(path, dict(sorted(tensors.items())), metadata)
