"""A model: its stored tensors, its side files, its form on disk, and the structure that follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from weightsurgery.documents import Document
from weightsurgery.model.configs import Files, config_of
from weightsurgery.model.names import part_of
from weightsurgery.model.structure import Structure
from weightsurgery.model.ties import with_stored_ties
from weightsurgery.tensors.compare import fingerprint
from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.tensor import Tensor


@dataclass(frozen=True)
class Model:
    label: str
    """What the user called it, for messages."""
    name: str
    """Its Hub id, or its file or folder name without any path or suffix."""
    form: Literal["file", "folder", "numpy", "torch"]
    tensors: Mapping[str, Tensor]
    """As they are stored."""
    shards: Mapping[str, str] = field(default_factory=dict)
    """For a folder: the file that each tensor has in an output of the same form."""
    indexes: tuple[str, ...] = ()
    """The index files that such an output has."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names that the file or shared memory declares tied, each with the stored name that it is tied to."""
    files: Files = field(default_factory=dict)
    """The side files that define the model: configs, tokenizer, code."""
    extras: Mapping[str, Path] = field(default_factory=dict)
    """The other files that an output inherits, such as the licence."""
    nearby: Files = field(default_factory=dict)
    """Configs beside a single file. They help to read it, and are not part of it."""
    paths: tuple[Path, ...] = ()
    """Everything on disk that it was read from."""
    opened: tuple[OpenFile, ...] = ()
    """The files that its tensors are read from as they are needed."""
    adapter: "Model | None" = None
    """An adapter in its folder, which the registry adds to the weights."""
    doubtful: frozenset[str] = frozenset()
    """The files and folders of further weights that nothing vouches for. They may be a teacher or a snapshot."""
    left: tuple[str, ...] = ()
    """The files in its folder that no loader reads, and that no output gets."""
    notes: tuple[str, ...] = ()
    """Choices that were made in reading it."""

    @cached_property
    def config(self) -> Document:
        return config_of(self.files or self.nearby, self.label)

    @cached_property
    def structure(self) -> Structure:
        on_disk = bool(self.paths) or not self.in_memory
        plain = Structure.of(self.label, self.tensors, self.config, split=True, on_disk=on_disk)
        return with_stored_ties(plain, {alias: root for alias, root in self.aliases.items() if root in self.tensors})

    def without_strays(self, source: "Model") -> "Model":
        """The model without the doubtful further weights that the source lacks."""
        strays = self.doubtful and self.doubtful - {part_of(name) for name in source.tensors}
        if not strays:
            return self
        tensors, files = self.tensors.items(), self.files.items()
        return replace(
            self,
            tensors={name: tensor for name, tensor in tensors if part_of(name) not in strays},
            files={name: data for name, data in files if part_of(name) not in strays},
            doubtful=self.doubtful - strays,
            left=tuple(sorted({*self.left, *strays})),
        )

    @property
    def in_memory(self) -> bool:
        """Whether a result of its form is returned, and not written."""
        return self.form in ("numpy", "torch")

    @property
    def stem(self) -> str:
        return self.name.rpartition("/")[2]

    @cached_property
    def identity(self) -> Document:
        """What an output records about this input."""
        return {"name": self.name, "fingerprint": fingerprint(self.tensors)}
