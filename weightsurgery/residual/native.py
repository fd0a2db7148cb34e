"""The residual file, format version 1. docs/formats.md is its specification."""

import json
import math
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from weightsurgery.checkpoint import documents
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.model import RECORD_KEY, Checkpoint
from weightsurgery.checkpoint.precision import FLOATS
from weightsurgery.checkpoint.sidefiles import SideChange, without_paths
from weightsurgery.checkpoint.staging import Destination
from weightsurgery.checkpoint.tensor import MemoryTensor, Tensor, is_matrix, matrix_shape
from weightsurgery.checkpoint.writer import write_file
from weightsurgery.errors import SurgeryError, refuse_newer
from weightsurgery.linalg.bands import band_size
from weightsurgery.residual.model import NewRows, Residual
from weightsurgery.residual.updates import PROBES, AdapterLayer, Band, Dense, LowRank, Update

FORMAT = 1
Parts = dict[str, Tensor]


def key(part: str, name: str) -> str:
    return f"{part}/{name}"


def encode(name: str, update: Update, parent: str | Tensor | None) -> tuple[Document, Parts]:
    """An update's entry in the header, and its tensors."""
    entry: Document = {"kind": "dense", "shape": list(update.shape)}
    entry |= {"source": parent} if isinstance(parent, str) else {}
    parts: Parts
    if isinstance(update, Band):
        entry |= {"kind": "band", "source": update.digest, "off_diag": update.off_diag, "probe": update.probe.tolist()}
        parts = {"band": MemoryTensor(update.label, update.entries)}
    elif isinstance(update, LowRank) and (update.is_compact or update.layer):
        entry |= {"kind": "lowrank"} | ({"adapter": vars(update.layer)} if update.layer else {})
        parts = {"left": update.left, "right": update.right}
    elif isinstance(update, Dense):
        parts = {"dense": update.parts[0], "exact_at": update.places, "exact": update.exact}
    else:
        parts = {"dense": update}
    return entry, {key(part, name): tensor for part, tensor in parts.items()}


def encode_rest(residual: Residual) -> tuple[dict[str, Document], Parts]:
    """The entries and tensors for all of a residual but its updates."""
    entries = {name: {"kind": "replace" if name in residual.replaced else "new"} for name in residual.whole}
    parts = {key("whole", name): tensor for name, tensor in residual.whole.items()}
    for name, new in residual.new_rows.items():
        parts |= {key("row_ids", name): MemoryTensor(name, new.ids.astype(np.int64)), key("rows", name): new.rows}
    side = residual.side or SideChange()
    for moment, files in (("before", side.before), ("after", side.after)):
        for name, data in files.items():
            parts[key(moment, name)] = MemoryTensor(name, np.frombuffer(without_paths(name, data), np.uint8))
    return entries, parts


def metadata(residual: Residual, entries: Mapping[str, Document]) -> dict[str, str]:
    description = {
        "format": FORMAT,
        "name": residual.name,
        "spectral": residual.spectral,
        "untied": dict(residual.untied),
    }
    description["tensors"] = dict(sorted(entries.items()))
    return {RECORD_KEY: documents.compact({**residual.record, "residual": description})}


def header_room(name: str) -> int:
    """An upper bound on what one update adds to the header."""
    return 10 * len(json.dumps(name)) + 2000


def save(residual: Residual, destination: Destination) -> None:
    """Write a residual whose updates are all at hand."""
    entries, parts = encode_rest(residual)
    for name, update in residual.updates.items():
        entries[name], own = encode(name, update, residual.parents.get(name))
        parts |= own
    with destination.staged() as draft:
        write_file(draft, parts, metadata(residual, entries))


def read(file: Checkpoint, record: Document) -> Residual:
    description = record["residual"]
    version = description.get("format") if isinstance(description, dict) else None
    refuse_newer(file.label, "residual", version, FORMAT)
    try:
        _require(version == FORMAT, "its format version is missing")
        return _decode(file, record, description)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        finding = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SurgeryError(f"{file.label} is a corrupt residual file: {finding}. Fetch or make it again.") from None


def _require(condition: object, finding: str) -> None:
    if not condition:
        raise ValueError(finding)


def _decode(file: Checkpoint, record: Document, description: Document) -> Residual:
    left = dict(file.tensors)
    updates, whole, parents = {}, {}, {}
    for name, entry in description["tensors"].items():
        if entry["kind"] in ("new", "replace"):
            whole[name] = left.pop(key("whole", name))
            continue
        updates[name] = _decode_update(name, f"{name} in {file.label}", entry, left)
        if entry["kind"] != "band" and "source" in entry:
            parents[name] = str(entry["source"])
    new_rows = {}
    for name in [stored.partition("/")[2] for stored in left if stored.startswith("rows/")]:
        ids, rows = left.pop(key("row_ids", name)), left.pop(key("rows", name))
        _require(
            ids.dtype == "I64" and len(ids.shape) == 1 and rows.dtype in FLOATS,
            f"the new rows of {name} lack their ids",
        )
        new_rows[name] = NewRows(ids.raw(0, ids.size), rows)
        _require(all(0 <= index < 1 << 24 for index in new_rows[name].ids), f"a token id of {name} is out of range")
    files: dict[str, dict[str, bytes]] = {"before": {}, "after": {}}
    for stored, tensor in left.items():
        moment, _, name = stored.partition("/")
        _require(moment in files and tensor.dtype == "U8", f"nothing describes {stored}")
        inside = name == PurePosixPath(name).as_posix() and not any(p in ("", ".", "..") for p in name.split("/"))
        _require(inside and "\0" not in name, f"the side file {name!r} would lie outside the model's folder")
        files[moment][name] = tensor.raw(0, tensor.size).tobytes()
    untied = {str(alias): str(stored) for alias, stored in description["untied"].items()}
    _require(set(untied) <= set(updates), "an untied tensor has no update")
    return Residual(
        str(description["name"]),
        file,
        updates,
        whole,
        frozenset(name for name in whole if description["tensors"][name]["kind"] == "replace"),
        new_rows,
        untied,
        parents,
        SideChange(files["before"], files["after"]),
        bool(description["spectral"]),
        {field: value for field, value in record.items() if field != "residual"},
    )


def _decode_update(name: str, label: str, entry: dict[str, Any], left: Parts) -> Update:
    def take(part: str, shape: tuple[int, ...] | None = None) -> Tensor:
        tensor = left.pop(key(part, name))
        _require(tensor.dtype == "I64" if part == "exact_at" else tensor.dtype in FLOATS, f"{name} has a wrong dtype")
        _require(shape in (None, tensor.shape), f"the {part} part of {name} has a wrong shape")
        tensor.label = label
        return tensor

    shape = tuple(entry["shape"])
    _require(all(type(length) is int and length >= 0 for length in shape), f"{name} has no valid shape")
    if entry["kind"] == "dense":
        delta = take("dense", shape)
        if key("exact_at", name) not in left:
            return delta
        places = take("exact_at")
        return Dense(delta, places, take("exact", (places.size,)))
    _require(entry["kind"] in ("band", "lowrank"), f"{name} has the unknown kind {entry['kind']!r}")
    rows, columns = matrix_shape(shape)
    if entry["kind"] == "lowrank":
        factor = take("left")
        _require(len(factor.shape) == 2 and factor.shape[0] == rows and factor.size, f"{name} has a wrong left factor")
        layer = AdapterLayer(**entry["adapter"]) if "adapter" in entry else None
        return LowRank(label, shape, factor, take("right", (factor.shape[1], columns)), layer)
    off_diag, probe = entry["off_diag"], np.array(entry["probe"], np.float64)
    _require(is_matrix(shape) and type(off_diag) is int and off_diag >= 0, f"{name} has no valid band")
    _require(probe.shape == (PROBES,) and math.isfinite(probe.sum()), f"{name} has no valid probe")
    band = take("band", (band_size(min(rows, columns), off_diag),))
    return Band(label, shape, band.matrix().reshape(-1), off_diag, probe, str(entry["source"]))
