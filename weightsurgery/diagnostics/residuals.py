"""Describes a residual or adapter by itself, without its source."""

import math

from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import FineTune
from weightsurgery.delta.update import Update
from weightsurgery.diagnostics import side_files
from weightsurgery.diagnostics.report import Report, SideFile, UpdateReport
from weightsurgery.documents import Document
from weightsurgery.model.model import Model
from weightsurgery.model.selection import Selection
from weightsurgery.tensors.views import as_real


def describe_residual(residual: FineTune, file: Model, selection: Selection) -> Report:
    """`file` is what the residual was read from, with all that it stores."""
    updates = []
    for name, change in residual.changes.items():
        if change.update and selection.keeps(name):
            updates.append(_describe(name, change.update, change.update.kind))
        elif change.values and selection.keeps(name):
            updates.append(_describe(name, Dense(as_real(change.values)), "whole"))
    parent, size = _parent(residual), sum(tensor.nbytes for tensor in residual.origin.tensors.values())
    about = {
        "name": residual.name,
        "kind": residual.kind,
        "parent": parent or None,
        "bytes": size,
    }
    summary = (
        f"{residual.name} is a residual of {parent.get('name', 'an unnamed model')}, of kind {residual.kind}: "
        f"{len(updates)} tensors in {size:,} bytes."
    )
    held = tuple(SideFile(name, residual.name) for name in side_files.in_residual(file))
    return Report("residual", (residual.origin.name,), summary, updates=tuple(updates), side_files=held, about=about)


def _parent(residual: FineTune) -> Document:
    """The model that it says it was made for."""
    recorded = residual.record.get("inputs")
    inputs = recorded if isinstance(recorded, dict) else {}
    named = {"name": residual.base_name} if residual.base_name else {}
    return inputs.get("target") or inputs.get("source") or inputs.get("model") or named


def _describe(name: str, update: Update, kind: str) -> UpdateReport:
    total, rank = update.energy(), update.factors.rank if update.factors else None
    if not math.isfinite(total):
        return UpdateReport(name, update.shape, kind, update.stored_size, None, rank, "nan")
    return UpdateReport(name, update.shape, kind, update.stored_size, math.sqrt(total), rank, "ok" if total else "zero")
