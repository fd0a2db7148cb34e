"""The header entries and tensors that stand for each part of a residual."""

import json
from collections.abc import Mapping

import numpy as np

from weightsurgery import documents
from weightsurgery.delta.band import Band
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import FineTune, NewRows
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.delta.update import Update
from weightsurgery.documents import Document
from weightsurgery.engine.staging import Destination
from weightsurgery.formats.residual.reader import VERSION, key
from weightsurgery.formats.safetensors.writer import write_file
from weightsurgery.model.record import RECORD_KEY
from weightsurgery.model.side_files import SideChange, without_paths
from weightsurgery.tensors.tensor import MemoryTensor, Tensor

Parts = dict[str, Tensor]


def is_stored_densely(update: Update) -> bool:
    """Factors that are no smaller than their product are kept only so that an adapter can go out as it came."""
    if factors := update.factors:
        return factors.stored_size >= factors.size and factors.layer is None
    return update.streams


def encode_update(name: str, update: Update, parent: str | None) -> tuple[Document, Parts]:
    """`parent` is the sampled digest of the source's tensor."""
    entry: Document = {"kind": Dense.kind, "shape": list(update.shape)} | ({"source": parent} if parent else {})
    parts: Parts = {"dense": update}
    match update:
        case Band():
            probe = update.probe.values.tolist()
            entry |= {"kind": update.kind, "source": update.digest, "off_diag": update.off_diag, "probe": probe}
            parts = {"band": MemoryTensor(update.label, update.entries)}
        case LowRank() if not is_stored_densely(update):
            entry |= {"kind": update.kind} | ({"adapter": vars(update.layer)} if update.layer else {})
            parts = {"left": update.left, "right": update.right}
    return entry, {key(part, name): tensor for part, tensor in parts.items()}


def encode_whole(name: str, values: Tensor, *, replaces: bool) -> tuple[Document, Parts]:
    return {"kind": "replace" if replaces else "new"}, {key("whole", name): values}


def encode_rows(name: str, new: NewRows) -> Parts:
    return {key("row_ids", name): MemoryTensor(name, new.ids.astype(np.int64)), key("rows", name): new.rows}


def encode_side(side: SideChange) -> Parts:
    return {
        key(moment, name): MemoryTensor(name, np.frombuffer(without_paths(name, data), np.uint8))
        for moment, files in (("before", side.before), ("after", side.after))
        for name, data in files.items()
    }


def metadata(
    record: Document, entries: Mapping[str, Document], *, name: str, spectral: bool, untied: Mapping[str, str]
) -> dict[str, str]:
    description = {"format": VERSION, "name": name, "spectral": spectral, "untied": dict(untied)}
    return {
        RECORD_KEY: documents.compact({**record, "residual": description | {"tensors": dict(sorted(entries.items()))}})
    }


def header_room(name: str) -> int:
    """An upper bound on what one update adds to the header."""
    return 10 * len(json.dumps(name)) + 2000


def save_updates(finetune: FineTune, destination: Destination) -> None:
    """Write a fine-tune that is nothing but updates which are at hand, such as the bands that SVFT trained."""
    entries, parts = {}, Parts()
    for name, change in finetune.changes.items():
        assert change.update is not None and not isinstance(change.parent, Tensor)
        entries[name], own = encode_update(name, change.update, change.parent)
        parts |= own
    described = metadata(finetune.record, entries, name=finetune.name, spectral=finetune.spectral, untied={})
    with destination.staged() as draft:
        write_file(draft, parts, described)
