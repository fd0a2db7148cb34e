"""Reads a residual file, and checks every claim of its header against its tensors."""

import math
from pathlib import PurePosixPath

import numpy as np

from weightsurgery import documents
from weightsurgery.delta.band import PROBES, Band, Probe
from weightsurgery.delta.dense import Dense, WithExactValues
from weightsurgery.delta.finetune import Change, FineTune, NewRows, Reach
from weightsurgery.delta.low_rank import AdapterLayer, LowRank
from weightsurgery.delta.update import Update
from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError, refuse_newer
from weightsurgery.linalg.bands import band_size
from weightsurgery.model.model import Model
from weightsurgery.model.record import RECORD_KEY
from weightsurgery.model.side_files import SideChange
from weightsurgery.tensors.precision import FLOATS
from weightsurgery.tensors.tensor import Shape, Tensor, is_matrix, matrix_shape

VERSION = 1
_MOST_TOKENS = 1 << 24


def key(part: str, name: str) -> str:
    """The name in the file of one part of a weight's entry."""
    return f"{part}/{name}"


def _record(file: Model) -> Document:
    return documents.parse(file.metadata.get(RECORD_KEY, "{}"), f"The record in {file.label}")


def recognises(file: Model) -> bool:
    return "residual" in _record(file)


def read(file: Model) -> FineTune:
    record = _record(file)
    description = record.pop("residual")
    version = description.get("format") if isinstance(description, dict) else None
    refuse_newer(file.label, "residual", version, VERSION)
    try:
        _require(version == VERSION, "its format version is missing")
        return _decode(file, record, description)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        finding = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SurgeryError(f"{file.label} is a corrupt residual file: {finding}. Fetch or make it again.") from None


def _require(condition: object, finding: str) -> None:
    if not condition:
        raise ValueError(finding)


def _decode(file: Model, record: Document, description: Document) -> FineTune:
    unread = dict(file.tensors)
    entries = description["tensors"]
    untied = {str(alias): str(stored) for alias, stored in description["untied"].items()}
    new_rows = {name: _new_rows(name, unread) for name in _names_with("rows", unread)}
    _require(untied.keys() <= entries.keys(), "an untied tensor has no update")
    changes = {name: Change(new_rows=rows) for name, rows in new_rows.items()}
    for name, entry in entries.items():
        reach = Reach.NOTHING if name in untied else Reach.ALL
        if entry["kind"] in ("new", "replace"):
            changes[name] = Change(unread.pop(key("whole", name)), replaces=entry["kind"] == "replace", reach=reach)
            continue
        update = _update(name, f"{name} in {file.label}", entry, unread)
        parent = str(entry["source"]) if entry["kind"] != "band" and "source" in entry else None
        digest = str(entry["source_all"]) if "source_all" in entry else None
        changes[name] = Change(None, update, new_rows.get(name), parent=parent, reach=reach, parent_digest=digest)
    name, spectral = str(description["name"]), bool(description["spectral"])
    return FineTune(name, file, changes, untied, _side_change(unread), spectral, record)


def _names_with(part: str, tensors: dict[str, Tensor]) -> list[str]:
    return [stored.partition("/")[2] for stored in tensors if stored.startswith(f"{part}/")]


def _new_rows(name: str, unread: dict[str, Tensor]) -> NewRows:
    ids, rows = unread.pop(key("row_ids", name)), unread.pop(key("rows", name))
    _require(
        ids.dtype == "I64" and len(ids.shape) == 1 and rows.dtype in FLOATS, f"the new rows of {name} lack their ids"
    )
    new = NewRows(ids.raw(0, ids.size), rows)
    _require(all(0 <= index < _MOST_TOKENS for index in new.ids), f"a token id of {name} is out of range")
    return new


def _side_change(unread: dict[str, Tensor]) -> SideChange:
    files: dict[str, dict[str, bytes]] = {"before": {}, "after": {}}
    for stored, tensor in unread.items():
        moment, _, name = stored.partition("/")
        _require(moment in files and tensor.dtype == "U8", f"nothing describes {stored}")
        inside = name == PurePosixPath(name).as_posix() and not any(p in ("", ".", "..") for p in name.split("/"))
        _require(inside and "\0" not in name, f"the side file {name!r} would lie outside the model's folder")
        files[moment][name] = tensor.raw(0, tensor.size).tobytes()
    return SideChange(files["before"], files["after"])


def _update(name: str, label: str, entry: Document, unread: dict[str, Tensor]) -> Update:
    def take(part: str, shape: Shape | None = None) -> Tensor:
        tensor = unread.pop(key(part, name))
        _require(tensor.dtype == "I64" if part == "exact_at" else tensor.dtype in FLOATS, f"{name} has a wrong dtype")
        _require(shape in (None, tensor.shape), f"the {part} part of {name} has a wrong shape")
        tensor.label = label
        return tensor

    shape = tuple(entry["shape"])
    _require(all(type(length) is int and length >= 0 for length in shape), f"{name} has no valid shape")
    if entry["kind"] == Dense.kind:
        difference = take("dense", shape)
        if key("exact_at", name) not in unread:
            return Dense(difference)
        places = take("exact_at")
        return Dense(WithExactValues(difference, places, take("exact", (places.size,))))
    _require(entry["kind"] in (Band.kind, LowRank.kind), f"{name} has the unknown kind {entry['kind']!r}")
    rows, columns = matrix_shape(shape)
    if entry["kind"] == LowRank.kind:
        left = take("left")
        _require(len(left.shape) == 2 and left.shape[0] == rows and left.size, f"{name} has a wrong left factor")
        layer = AdapterLayer(**entry["adapter"]) if "adapter" in entry else None
        return LowRank(label, shape, left, take("right", (left.shape[1], columns)), layer)
    off_diag, probe = entry["off_diag"], np.array(entry["probe"], np.float64)
    _require(is_matrix(shape) and type(off_diag) is int and off_diag >= 0, f"{name} has no valid band")
    _require(probe.shape == (PROBES,) and math.isfinite(probe.sum()), f"{name} has no valid probe")
    band = take("band", (band_size(min(rows, columns), off_diag),))
    return Band(label, shape, band.matrix().reshape(-1), off_diag, Probe(probe), str(entry["source"]))
