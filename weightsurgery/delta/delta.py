"""A delta: a fine-tune laid on the weights of one model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from weightsurgery.delta.finetune import FineTune, NewRows
from weightsurgery.delta.low_rank import AdapterLayer
from weightsurgery.delta.parents import Claim
from weightsurgery.delta.relayout import as_update
from weightsurgery.delta.update import Update
from weightsurgery.model.configs import Files
from weightsurgery.model.model import Model
from weightsurgery.model.side_files import SideChange
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import Weight
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rows import pick_rows
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Difference


@dataclass(frozen=True)
class WeightDelta:
    """What happens to one weight. The update, the source and the target all have the source's order of rows."""

    source: Tensor
    """What the update was made on."""
    target: Tensor
    """What it will be added to."""
    update: Update | None = None
    new_rows: NewRows | None = None
    replacement: Tensor | None = None
    rows: Values | None = None
    """The source's row for each of the target's, where their tokens or labels differ."""

    @property
    def is_empty(self) -> bool:
        return self.update is None and self.new_rows is None and self.replacement is None

    def in_target_order(self, update: Update) -> Update:
        return update if self.rows is None else as_update(pick_rows((update, self.rows)))

    def same_as(self, other: "WeightDelta") -> bool:
        if self is other:
            return True
        if self.update and other.update and not self.update.same_as(other.update):
            return False
        if self.new_rows and other.new_rows and not np.array_equal(self.new_rows.ids, other.new_rows.ids):
            return False
        rows = (each.new_rows.rows if each.new_rows else None for each in (self, other))
        same_rest = _same(*rows) and _same(self.replacement, other.replacement)
        return same_rest and (self.update is None) == (other.update is None)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return same_values(first, second) if first and second else first is second


@dataclass(frozen=True)
class Delta:
    """`bind` lays a fine-tune on its source, and `align` moves it from there to a target."""

    finetune: FineTune
    model: Model
    structure: Structure
    """The model's, with the ties that came to light."""
    weights: Mapping[str, WeightDelta]
    """For the weights that change. A tied name has an entry of its own only if it is `untied`."""
    untied: frozenset[str]
    """The tied names that no longer follow their weight."""
    added: Mapping[str, Tensor]
    """Tensors that the model lacks, as they are to be stored."""
    side: SideChange
    """What the fine-tune changed in its source's side files."""
    files: Files
    """The side files of the result. Until the delta is aligned, they are the model's own."""
    overriding: frozenset[str] = frozenset()
    """Those of `added` that take the place of a target's tensor of that name."""
    labels: Mapping[int, str] = field(default_factory=dict)
    """Of the head that the fine-tune brings whole, if it brings one."""
    notes: tuple[str, ...] = ()
    claims: tuple[Claim, ...] = ()
    """What has still to be checked of the source."""
    opened: tuple[OpenFile, ...] = ()
    """The files of the source, the fine-tune and the model."""

    @property
    def is_empty(self) -> bool:
        return not self.weights and not self.added

    @property
    def adapter_layers(self) -> dict[str, AdapterLayer]:
        """How PEFT knows each weight whose update came from an adapter."""
        factors = {name: entry.update.factors for name, entry in self.weights.items() if entry.update}
        return {name: each.layer for name, each in factors.items() if each and each.layer}

    @property
    def saved_whole(self) -> set[str]:
        """The weights that an adapter trained in full beside its factors."""
        if self.finetune.is_model:
            return set()
        updates = {name: entry.update for name, entry in self.weights.items() if entry.update}
        return {name for name, update in updates.items() if isinstance(update.unwrapped, Difference)}

    def key(self, weight: Weight) -> str:
        """The name of the entry that decides a weight, which may be tied in ways that this delta does not know."""
        known = self.structure.named.get(weight.name) or self.structure.named[weight.root]
        return known.name if known.name in self.untied else known.root

    def of(self, weight: Weight) -> WeightDelta | None:
        """What happens to a weight, under any of its names."""
        return self.weights.get(self.key(weight))


def settle_ties(
    entries: Mapping[str, WeightDelta], structure: Structure
) -> tuple[dict[str, WeightDelta], frozenset[str]]:
    """From entries under any names: one for each weight that changes, and the tied names that go their own way.

    A name without an entry follows its weight.
    """
    weights: dict[str, WeightDelta] = {}
    untied = set()
    for name, entry in entries.items():
        root = structure.named[name].root
        if not weights.setdefault(root, entries.get(root, entry)).same_as(entry):
            weights[name] = entry
            untied.add(name)
    return {name: entry for name, entry in weights.items() if not entry.is_empty}, frozenset(untied)
