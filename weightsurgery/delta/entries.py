"""Turns a fine-tune's changes into what happens to each of the source's weights."""

from collections.abc import Callable, Mapping

import numpy as np

from weightsurgery.delta import problems
from weightsurgery.delta.delta import WeightDelta
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import Change, FineTune, NewRows
from weightsurgery.delta.relayout import as_update
from weightsurgery.errors import SurgeryError
from weightsurgery.model.model import Model
from weightsurgery.model.vocabulary import Table
from weightsurgery.model.weight import Role, Weight, weights_in
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.precision import FLOATS
from weightsurgery.tensors.rearrange import scatter
from weightsurgery.tensors.rows import filled_rows, pick_rows, row_count, same_row_size
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Difference, Zeros, as_real


class _MisfitError(SurgeryError):
    """One change does not fit its weight. These are collected, and reported together."""


def entries_for(
    changes: Mapping[str, Change],
    views: Mapping[str, Tensor],
    finetune: FineTune,
    source: Model,
    copies: Callable[[str, str], bool],
) -> tuple[dict[str, WeightDelta], list[str]]:
    """An entry, perhaps empty, for each weight that the changes reach; and what does not fit.

    `views` has the source's values in the fine-tune's layout. `copies` says whether the user wants a weight whole.
    """
    entries: dict[str, WeightDelta] = {}
    by_root: dict[tuple[int, str], WeightDelta] = {}
    rearranged, misfits = [], []
    for name, change in changes.items():
        view = views.get(name)
        if view is None:
            continue
        try:
            if not isinstance(view, Weight):
                rearranged.append((name, view, _entry(name, change, view, finetune, source)))
                continue
            key = id(change), view.root  # The names of a tied tensor share one entry.
            if key not in by_root:
                whole = change.replaces or copies(name, view.name)
                by_root[key] = _copied(change, view) if whole else _entry(name, change, view, finetune, source)
            entries[view.name] = by_root[key]
        except _MisfitError as misfit:
            misfits.append(str(misfit))
    updates = scatter((view, entry.update.unwrapped) for _, view, entry in rearranged if entry.update)
    for name, view, _ in rearranged:
        for weight in weights_in(view):
            if weight.name in entries and weight not in updates:
                continue
            update = updates.get(weight)
            entry = WeightDelta(
                weight, weight, None if update is None or isinstance(update, Zeros) else as_update(update)
            )
            whole = changes[name].replaces or copies(name, weight.name)
            entries[weight.name] = _copied(Change(update=entry.update), weight) if whole else entry
    return entries, misfits


def _copied(change: Change, weight: Weight) -> WeightDelta:
    if change.new_rows:
        raise _MisfitError(
            f"--copy needs the tuned {weight.name} whole, which a residual lacks. Use `ws apply`, then --tuned."
        )
    if change.update and change.update.shape != (change.values or weight).shape:
        raise _MisfitError(f"{change.update.label} does not fit {weight.label}, so it cannot be taken whole.")
    tuned = as_real(change.tuned(weight))
    if tuned.shape != weight.shape and (weight.is_part or not tuned.size):
        raise _MisfitError(f"{tuned.label} is {tuned.shape}, and cannot take the place of {weight.label}.")
    return WeightDelta(weight, weight, replacement=tuned)


def _entry(name: str, change: Change, original: Tensor, finetune: FineTune, source: Model) -> WeightDelta:
    """What a change does to the source's values, in the fine-tune's layout."""
    if not all(weight.is_trainable for weight in weights_in(original)):
        return WeightDelta(original, original)
    values, update = change.values, change.update
    if update and values and (update.shape != values.shape or same_values(values, original)):
        values = None  # PEFT saves an embedding beside its factors, changed or not.
    if values:
        return _difference(name, as_real(change.tuned(original)), original, finetune, source)
    if update and update.shape != original.shape:
        raise _MisfitError(problems.shape_mismatch(name, original, source.label, update, finetune.label))
    is_renamed = isinstance(original, Weight) and original.name != name
    if update and is_renamed and "model_type" in source.config:  # The adapter may have been made on another class.
        update = update.without_layer()
    return WeightDelta(original, original, update, change.new_rows)


def _difference(name: str, tuned: Tensor, original: Tensor, finetune: FineTune, source: Model) -> WeightDelta:
    if tuned.dtype not in FLOATS:
        raise _MisfitError(problems.not_floats(tuned, original))
    is_table = isinstance(original, Weight) and original.role is Role.TOKEN_TABLE
    new_rows = None
    if is_table and tuned.size and same_row_size(tuned, original):
        theirs = Table(row_count(tuned.shape), finetune.origin.files, finetune.label)
        rows = theirs.rows_for(Table(row_count(original.shape), source.files, source.label))
        if rows is not None:
            ids = np.setdiff1d(np.arange(theirs.rows), rows)
            new_rows = NewRows(ids, pick_rows((tuned, ids))) if ids.size else None
            tuned = filled_rows(tuned, rows, original)
    if tuned.shape != original.shape:
        name = original.name if isinstance(original, Weight) else name
        remedy = problems.NO_TOKENIZERS if is_table and len(original.shape) > 1 else ""
        remedy += f", or take the tuned one with --copy {name!r}" if tuned.size else ""
        raise _MisfitError(problems.shape_mismatch(name, original, source.label, tuned, finetune.label, remedy))
    update = None if same_values(tuned, original) else Dense(Difference(tuned, original))
    return WeightDelta(original, original, update, new_rows)
