"""The bank folder, format version 1. docs/formats.md is its specification."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from weightsurgery import documents
from weightsurgery.delta.finetune import FineTune
from weightsurgery.documents import Document
from weightsurgery.engine.staging import Destination
from weightsurgery.errors import SurgeryError, nearest, refuse_newer
from weightsurgery.formats.checkpoint.reader import open_weights
from weightsurgery.formats.folder import read_small
from weightsurgery.formats.registry import load_residual
from weightsurgery.model.model import Model

VERSION = 1
MANIFEST, SOURCE, SIDE = "bank.json", "source.safetensors", "source-files.safetensors"
_FILE = re.compile(r"residuals/[\w-]+\.safetensors", re.ASCII)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sealed(document: Document) -> Document:
    contents = {key: value for key, value in document.items() if key != "checksum"}
    return contents | {"checksum": hashlib.sha256(documents.compact(contents).encode()).hexdigest()}


@dataclass(frozen=True)
class BankManifest:
    """A bank's list of contents, as it stood at one moment."""

    folder: Path
    source: Document
    residuals: Mapping[str, Document]

    @classmethod
    def read(cls, folder: Path) -> "BankManifest":
        path = folder / MANIFEST
        if not path.exists():
            raise SurgeryError(f"{folder} is not a bank: it has no {MANIFEST}. Make one with `ws bank init`.")
        document = documents.parse(read_small(path), str(path))
        refuse_newer(str(path), "bank", document.get("format"), VERSION)
        try:
            entries = {entry["name"]: entry for entry in document["residuals"]}
            if _sealed(document) == document and all(_FILE.fullmatch(entry["file"]) for entry in entries.values()):
                return cls(folder, document["source"], entries)
        except (KeyError, TypeError):
            pass
        raise SurgeryError(
            f"{path} is corrupt, or was edited. Restore it, or add {folder / 'residuals'}/* to a new bank."
        )

    def write(self) -> None:
        document = {
            "format": VERSION,
            "source": self.source,
            "residuals": [entry for _, entry in sorted(self.residuals.items())],
        }
        destination = Destination(self.folder / MANIFEST, force=True, precious=True).check([self.folder / SOURCE])
        with destination.staged() as draft:
            draft.write_bytes(documents.readable(_sealed(document)))

    def entry(self, name: str) -> Document:
        if name not in self.residuals:
            raise SurgeryError(f"{self.folder} has no residual {name!r}. Nearest: {nearest(name, self.residuals)}.")
        return self.residuals[name]

    def checksums(self) -> dict[str, str]:
        return {**self.source["files"], **{entry["file"]: entry["sha256"] for entry in self.residuals.values()}}

    def fault(self, file: str) -> str | None:
        path = self.folder / file
        if not path.is_file():
            return f"{path} is missing."
        return None if checksum(path) == self.checksums()[file] else f"{path} is corrupt: its checksum has changed."

    def residual(self, name: str) -> FineTune:
        file = self.entry(name)["file"]
        if fault := self.fault(file):
            raise SurgeryError(f"{fault} Add {name!r} to the bank again, with --force.")
        residual = load_residual(self.folder / file)
        # It was checked against all of the source as it was added, and the source has its own checksum.
        changes = {weight: replace(change, parent_digest=None) for weight, change in residual.changes.items()}
        return replace(residual, name=name, origin=replace(residual.origin, name=name), changes=changes)

    def source_model(self) -> Model:
        """The source, or the part of it that the bank holds."""
        for fault in filter(None, map(self.fault, self.source["files"])):
            raise SurgeryError(f"{fault} Restore it, or add {self.folder / 'residuals'}/* to a new bank.")
        stored = open_weights(self.folder / SIDE, "bank").tensors if SIDE in self.source["files"] else {}
        files = {name: tensor.raw(0, tensor.size).tobytes() for name, tensor in stored.items()}
        source = open_weights(self.folder / SOURCE, "bank")
        paths = (self.folder / MANIFEST, *map(self.folder.joinpath, self.checksums()))
        return replace(
            source,
            label=f"the source of {self.folder}",
            name=self.source["name"],
            form="folder",
            files=files,
            paths=tuple(filter(Path.exists, paths)),
        )
