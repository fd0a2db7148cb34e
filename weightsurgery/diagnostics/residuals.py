"""Describes a residual or adapter by itself, without its source."""

import math

from weightsurgery.checkpoint.selection import Selection
from weightsurgery.diagnostics.report import Report, UpdateReport
from weightsurgery.linalg.arrays import energy, product_energy
from weightsurgery.residual import peft
from weightsurgery.residual.matrices import energy_of
from weightsurgery.residual.model import Residual
from weightsurgery.residual.updates import Band, LowRank, Update, kind_of


def describe_residual(residual: Residual, selection: Selection) -> Report:
    kinds = {name: kind_of(update) for name, update in residual.updates.items()}
    tensors = {**residual.whole, **residual.updates}
    updates = tuple(
        _describe(name, each, kinds.get(name, "whole")) for name, each in tensors.items() if selection.keeps(name)
    )
    recorded = residual.record.get("inputs")
    inputs = recorded if isinstance(recorded, dict) else {}
    parent = inputs.get("target") or inputs.get("source") or inputs.get("model") or {}
    base = peft.settings_of(residual.origin).get("base_model_name_or_path")
    about = {
        "name": residual.name,
        "kind": residual.kind,
        "parent": parent or ({"name": base} if base else None),
        "bytes": sum(tensor.nbytes for tensor in residual.origin.tensors.values()),
        "side_files": sorted(residual.side.after) if residual.side else [],
    }
    origin = (about["parent"] or {}).get("name", "an unnamed model")  # type: ignore[union-attr]
    summary = (
        f"{residual.name} is a residual of {origin}, of kind {residual.kind}: {len(updates)} tensors in "
        f"{about['bytes']:,} bytes."
    )
    return Report("residual", (residual.origin.name,), summary, updates=updates, about=about)


def _describe(name: str, update: Update, kind: str) -> UpdateReport:
    if isinstance(update, Band):
        values, rank, total = update.entries.size, None, energy(update.entries)
    elif isinstance(update, LowRank):
        values, rank = update.left.size + update.right.size, update.rank
        total = product_energy(*(part.shared().reshape(part.shape) for part in update.parts))
    else:
        values, rank, total = update.size, None, energy_of(update)
    if not math.isfinite(total):
        return UpdateReport(name, update.shape, kind, values, None, rank, "nan")
    return UpdateReport(name, update.shape, kind, values, math.sqrt(total), rank, "ok" if total else "zero")
