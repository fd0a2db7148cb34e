"""An opened checkpoint: its tensors, its form on disk and its side files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from weightsurgery.checkpoint import documents
from weightsurgery.checkpoint.compare import fingerprint
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.precision import FLOATS
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.version import __version__

Files = Mapping[str, bytes]
RECORD_KEY = "weightsurgery"

_DERIVED = re.compile(r"(^|[._])(mask|masked_bias|inv_freq)$")


def is_weight(name: str, tensor: Tensor) -> bool:
    """Whether a fine-tune can change this tensor. Counters, indices, masks and RoPE tables follow from the config."""
    causal_mask = name.endswith(".bias") and len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1)
    return tensor.dtype in FLOATS and not _DERIVED.search(name) and not (causal_mask and "att" in name)


def record(operation: str, options: Document, inputs: Mapping[str, Document]) -> Document:
    """What an output says about how it was made."""
    return {"version": __version__, "operation": operation, "options": options, "inputs": dict(inputs)}


def config_of(files: Files, label: str) -> Document:
    return documents.parse(files["config.json"], f"config.json of {label}") if "config.json" in files else {}


@dataclass(frozen=True)
class Checkpoint:
    label: str
    """What the user called it, for messages."""
    name: str
    """Its Hub id, or its file or folder name without any path or suffix."""
    form: Literal["file", "folder", "numpy", "torch"]
    tensors: Mapping[str, Tensor]
    shards: Mapping[str, str] = field(default_factory=dict)
    """For a folder: the safetensors file that each tensor has in an output of the same form."""
    index: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names known to be tied, stored or not, each with the stored name that it is tied to."""
    files: Files = field(default_factory=dict)
    """The side files that define the model: configs, tokenizer, code."""
    extras: Mapping[str, Path] = field(default_factory=dict)
    """The other files that an output inherits, such as the licence."""
    nearby: Files = field(default_factory=dict)
    """Configs beside a single file. They help to read it, and are not part of it."""
    paths: tuple[Path, ...] = ()
    """Everything on disk that it was read from."""

    @cached_property
    def config(self) -> Document:
        return config_of(self.files or self.nearby, self.label)

    @property
    def stem(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def identity(self) -> Document:
        """What an output records about this input."""
        return {"name": self.name, "fingerprint": fingerprint(self.tensors)}
