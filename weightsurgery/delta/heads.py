"""Classifier heads, whose rows follow their labels."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from weightsurgery.delta.delta import WeightDelta
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import Change
from weightsurgery.documents import Document
from weightsurgery.model import configs, labels
from weightsurgery.model.families import detr
from weightsurgery.model.side_files import SideChange
from weightsurgery.model.weight import Role, Weight
from weightsurgery.tensors.compare import RELATED, cosine
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rows import pick_rows
from weightsurgery.tensors.tensor import MemoryTensor, Tensor, is_matrix
from weightsurgery.tensors.views import Difference, Sum


def is_head(entry: WeightDelta) -> bool:
    return isinstance(entry.source, Weight) and entry.source.role is Role.LABELLED_HEAD


def follow_labels(
    changes: Mapping[str, Change], originals: Mapping[str, Tensor], side: SideChange, source: Document
) -> tuple[dict[str, Change], SideChange]:
    """The changes with the head's rows in the source's order. A head for other labels replaces the source's."""
    heads = {
        name: head
        for name, head in originals.items()
        if name in changes and isinstance(head, Weight) and head.role is Role.LABELLED_HEAD
    }
    before, after = side.configs(source)
    stated, _ = detr.split_claims(before, after)
    tuned = {name: changes[name].tuned(head) for name, head in heads.items() if _has_tuned_values(changes[name], head)}
    if not tuned:
        return dict(changes), side
    name = max(tuned, key=lambda name: tuned[name].size)
    have, want = _labels_of_tuned(tuned[name], heads[name], stated, before), _labels_of(heads[name], before)
    if have == want:
        return dict(changes), side
    rows = labels.rows_for(have, want)
    same_task = len(have) == len(want) and (rows >= 0).all()
    was_unnamed = not any(have) or not any(want)
    if not same_task or (was_unnamed and _was_trained_afresh(tuned[name], heads[name])):
        return {**changes, **{name: Change(values, replaces=True) for name, values in tuned.items()}}, side
    if np.array_equal(rows, np.arange(rows.size)):
        return dict(changes), side
    ordered = {name: Change(pick_rows((values, rows))) for name, values in tuned.items()}
    stated_before = before if configs.CONFIG in side.before else {}
    return {**changes, **ordered}, side.with_configs(stated_before, configs.take(after, before, configs.TASK))


def _has_tuned_values(change: Change, head: Tensor) -> bool:
    fits = change.update is None or change.update.shape == (change.values or head).shape
    return fits and not change.replaces and change.tensor.size > 0 and _same_inputs(change.tensor, head)


def _same_inputs(first: Tensor, second: Tensor) -> bool:
    return bool(first.shape) and first.shape[1:] == second.shape[1:]


def _labels_of(head: Tensor, config: Document) -> labels.Labels:
    return labels.row_labels(config, head.shape[0])


def _labels_of_tuned(tuned: Tensor, original: Tensor, config: Document, source: Document) -> labels.Labels:
    """An adapter may bring a head of another size, and no names for its rows."""
    names_are_the_sources = configs.labels_of(config) == configs.labels_of(source)
    return _labels_of(tuned, {} if names_are_the_sources and tuned.shape != original.shape else config)


def _was_trained_afresh(tuned: Tensor, original: Tensor) -> bool:
    return is_matrix(original.shape) and cosine(tuned, original) < RELATED


def target_rows(head: Weight, source: Document, target_head: Tensor, target: Document) -> tuple[Values, Values] | None:
    """The target's row for each of the source's, and the reverse. None if they line up already."""
    ours, theirs = _labels_of(target_head, target), _labels_of(head, source)
    if not _same_inputs(head, target_head) or not any(ours) or not any(theirs):
        return None
    picks = labels.rows_for(ours, theirs)
    if len(ours) == len(theirs) and np.array_equal(picks, np.arange(picks.size)):
        return None
    return picks, labels.rows_for(theirs, ours)


def with_shared_labels_moved(
    heads: Mapping[str, WeightDelta], tuned: Document, source: Document, target: Document
) -> dict[str, WeightDelta]:
    """Heads that gained or lost labels, with target + (tuned − source) in the rows of labels that all three have.

    A head that was trained afresh owes nothing to the source's rows, and stays as it is.
    """

    def moved(entry: WeightDelta, head: Tensor) -> tuple[Tensor, float]:
        want = _labels_of(head, tuned)
        old, new = (
            labels.rows_for(_labels_of(*side), want) for side in ((entry.source, source), (entry.target, target))
        )
        shared = (old >= 0) & (new >= 0) & np.array([label is not None for label in want])
        are_comparable = all(
            _same_inputs(head, each) and each.shape[0] > 1 for each in (head, entry.source, entry.target)
        )
        if shared.sum() < 2 or not are_comparable:
            return head, 0
        likeness = cosine(pick_rows((head, np.flatnonzero(shared))), pick_rows((entry.source, old[shared])))
        drift = Difference(
            *(pick_rows((t, np.where(shared, rows, -1))) for t, rows in ((entry.target, new), (entry.source, old)))
        )
        return Sum(head, drift), likeness

    results = {name: moved(entry, entry.replacement) for name, entry in heads.items() if entry.replacement}
    if not results or not results[max(results, key=lambda name: results[name][0].size)][1] > RELATED:
        return {}
    return {name: replace(heads[name], replacement=head) for name, (head, _) in results.items()}


def relocated(entry: WeightDelta, moves: Mapping[int, int]) -> WeightDelta:
    """With an update that gives each new row of the target the values that the fine-tune gave the old one."""
    assert entry.update is not None
    change, old, new = entry.update.matrix(), list(moves), list(moves.values())
    trained = entry.source.matrix()[old] + change[old]
    change[old] = 0
    change[new] = trained - entry.target.matrix()[new]
    return replace(entry, update=Dense(MemoryTensor(entry.update.label, change.reshape(entry.update.shape))))
