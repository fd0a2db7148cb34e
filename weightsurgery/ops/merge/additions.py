"""Merges what fine-tunes bring besides updates: heads, added tokens, untied weights and side files."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from weightsurgery.delta.delta import Delta, WeightDelta
from weightsurgery.delta.finetune import NewRows
from weightsurgery.errors import refuse_all, some
from weightsurgery.model.structure import Structure, as_stored
from weightsurgery.model.vocabulary import read_vocabulary
from weightsurgery.model.weight import Weight
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import MemoryTensor, Tensor
from weightsurgery.tensors.views import Weighted

Shares = Callable[[Weight], Sequence[float]]
"""How much each input counts in a weight."""


def merged_additions(deltas: Sequence[Delta], shares: Shares) -> Delta:
    """A delta with all but the updates of these, which are aligned with one model. The last one's side files cover all.

    What several inputs bring under one name has no base to be merged against, so it is averaged.
    """
    structure = max((delta.structure for delta in deltas), key=lambda each: len(each.named) - len(each.weights))
    untied = frozenset(name for delta in deltas for name in delta.untied)
    averager, weights = _Averager(deltas, shares), {}
    for name in (*structure.weights, *sorted(untied)):
        weight = structure.named[name]
        entries = [delta.of(weight) for delta in deltas]
        if any(entry and entry.replacement for entry in entries):
            if any(entry and entry.update for entry in entries):
                averager.problems.append(
                    f"One input replaces {name} and another updates it. Use --exclude {name!r} or --copy {name!r}."
                )
            replacement = averager.average(weight, [entry.replacement if entry else None for entry in entries])
            weights[name] = WeightDelta(weight, weight, replacement=replacement)
        elif any(entry and entry.new_rows for entry in entries):
            weights[name] = WeightDelta(weight, weight, new_rows=_merged_rows(name, entries, deltas))
    added = {name: averager.average_stored(name) for delta in deltas for name in delta.added}
    refuse_all(list(dict.fromkeys(averager.problems)))
    notes = [note for delta in deltas for note in delta.notes]
    notes += [f"Averaged {some(averager.averaged)}, which several inputs add."] if averager.averaged else []
    return replace(
        deltas[-1], structure=structure, weights=weights, untied=untied, added=added, notes=tuple(dict.fromkeys(notes))
    )


class _Averager:
    """Averages the tensors that inputs bring whole, and lists those that it `averaged` and the `problems`."""

    def __init__(self, deltas: Sequence[Delta], shares: Shares) -> None:
        self._deltas, self._shares = deltas, shares
        self._added = [Structure.of("", delta.added, {}, split=False, on_disk=True).named for delta in deltas]
        self.averaged: dict[str, None] = {}
        self.problems: list[str] = []

    def average_stored(self, name: str) -> Tensor:
        found = [added.get(name) for added in self._added]
        first = next(filter(None, found))
        return as_stored(first, lambda _: self.average(first, [each and each.tensor for each in found]))

    def average(self, weight: Weight, brought: Sequence[Tensor | None]) -> Tensor:
        """`brought` has each input's tensor, or None."""
        found = {index: tensor for index, tensor in enumerate(brought) if tensor}
        first, *others = found.values()
        tasks = {tuple(sorted(labels.items())) for index in found if (labels := self._deltas[index].labels)}
        if not weight.is_trainable or all(same_values(first, tensor) for tensor in others):
            return first
        if len(tasks) > 1 or any(tensor.shape != first.shape for tensor in others):
            self.problems.append(
                f"The inputs each add a {weight.name}, for different labels or shapes. "
                f"Leave it out with --exclude {weight.name!r}."
            )
            return first
        shares = [abs(self._shares(weight)[index]) for index in found]
        self.averaged[weight.name] = None
        return Weighted([first, *others], [each / sum(shares) if any(shares) else 1 / len(found) for each in shares])


def _merged_rows(name: str, entries: Sequence[WeightDelta | None], deltas: Sequence[Delta]) -> NewRows:
    """A token that several inputs add gets the mean of their rows. Any token takes the place of padding."""
    tokens: dict[int, list[Values]] = {}
    padding = {}
    for entry, delta in zip(entries, deltas, strict=True):
        if entry is None or entry.new_rows is None:
            continue
        new, vocabulary = entry.new_rows, read_vocabulary(delta.files, "the output")
        for index, row in zip(new.ids.tolist(), np.split(new.rows.shared(), new.ids.size or 1), strict=False):
            if vocabulary and index in vocabulary.tokens:
                tokens.setdefault(index, []).append(row)
            else:
                padding[index] = [row]
    rows = padding | tokens
    means = np.array([np.mean(each, 0) for each in rows.values()], np.float32)
    return NewRows(np.array(list(rows), int), MemoryTensor(name, means))
