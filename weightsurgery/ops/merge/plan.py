"""Plans the merge of several fine-tunes that are aligned with one model, as a recipe says."""

import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from weightsurgery.delta.delta import Delta
from weightsurgery.delta.heads import is_head
from weightsurgery.delta.relayout import as_update
from weightsurgery.delta.transport import ADDITION, Transport
from weightsurgery.delta.update import Update
from weightsurgery.documents import Document
from weightsurgery.engine.cost import Cost, factoring
from weightsurgery.engine.plan import Plan
from weightsurgery.engine.planning import plan_for
from weightsurgery.engine.work import Outcome, PlannedUpdate, Workspace
from weightsurgery.errors import SurgeryError
from weightsurgery.model.configs import config_of
from weightsurgery.model.families import detr
from weightsurgery.model.names import block_of
from weightsurgery.model.selection import Selection
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import Role, Weight
from weightsurgery.ops.merge.additions import merged_additions
from weightsurgery.ops.merge.method import Merge, MergeMethod, weighted_sum
from weightsurgery.ops.merge.recipe import Recipe
from weightsurgery.ops.moving import planned_updates
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Mapped, Sum, Zeros

Combine = Callable[[Merge, Sequence[Tensor]], Tensor]
LONGEST_STEM = 120


def plan_merge(
    deltas: Sequence[Delta],
    recipe: Recipe,
    record: Document,
    seed: int,
    selection: Selection,
    transport: Transport = ADDITION,
    scale: float = 1,
) -> Plan:
    """One delta for each of the recipe's inputs, in its order. Each is first moved by `transport`, and scaled."""
    method, target = recipe.method, deltas[0].model
    merge_of = _Parameters(recipe, target.structure, seed)
    additions = merged_additions(deltas, lambda weight: method.shares(merge_of.added(weight)))
    if recipe.keeps_base_tokens and any(entry.new_rows for entry in additions.weights.values()):
        raise SurgeryError(
            "The recipe asks for the base's tokenizer, which would drop the tokens that its models add. Use `union`."
        )
    structure, moved = additions.structure, [planned_updates(delta, transport, scale) for delta in deltas]
    has_claims = detr.CLAIMED in config_of(additions.files, "the output") and not method.interpolates
    updates = {}
    for name in (*structure.weights, *sorted(additions.untied)):
        weight, brought = structure.named[name], additions.weights.get(name)
        parts = [own.get(delta.key(weight)) for own, delta in zip(moved, deltas, strict=True)]
        if not weight.is_trainable or not weight.size or (brought and brought.replacement):
            continue
        if not any(parts) and not (method.interpolates and selection.keeps(*structure.spellings(name))):
            continue
        merge = replace(merge_of(weight, structure), entries=[delta.of(weight) for delta in deltas], scale=scale)
        if any(parts) or method.scales_base(merge):
            by_class = has_claims and any(is_head(entry) for delta in deltas if (entry := delta.of(weight)))
            updates[name] = _planned(method, merge, parts, _combiner(method, weight, by_class=by_class))

    changing = (delta.finetune.origin.stem for delta, own in zip(deltas, moved, strict=True) if own)
    layers = {name: layer for delta in deltas for name, layer in delta.adapter_layers.items()}
    plan = plan_for(additions, updates, record, "+".join([target.stem, *changing])[:LONGEST_STEM], layers=layers)
    return replace(
        plan,
        name="+".join(delta.finetune.name for delta in deltas),
        inputs=(*target.paths, *(path for delta in deltas for path in delta.finetune.origin.paths)),
        saved_whole=frozenset(name for delta in deltas for name in delta.saved_whole),
        opened=tuple(file for delta in deltas for file in delta.opened),
        claims=tuple(claim for delta in deltas for claim in delta.claims),
        notes=(*plan.notes, *recipe.idle_settings([*structure.all_names, *additions.added])),
        # An average of two 16-bit models often lies halfway between neighbours, and one may equal the first.
        guarded=not method.interpolates,
    )


class _Parameters:
    """Works a recipe's filters and gradients out for each weight."""

    def __init__(self, recipe: Recipe, structure: Structure, seed: int) -> None:
        self._recipe, self._seed = recipe, seed
        self._depths, blocks = depths(list(structure.layout))
        if any(stated != [0, blocks] for stated in recipe.layer_ranges):
            raise SurgeryError(
                f"The recipe uses layer slicing, which is not supported: each layer_range must be [0, {blocks}]."
            )

    def _merge(self, names: Sequence[str], base: Tensor, depth: float, seed: int, *, is_layer: bool) -> Merge:
        recipe, method = self._recipe, self._recipe.method
        own_keys = [key for key in method.parameters if key in method.own_parameters]
        shared = {key: recipe.value(key, names, depth) for key in method.parameters if key not in own_keys}
        own = [{key: recipe.value(key, names, depth, each) for key in own_keys} for each in recipe.inputs]
        return Merge(names[0], base, shared, own, (self._seed, seed), is_layer)

    def __call__(self, weight: Weight, structure: Structure) -> Merge:
        # Whichever of a tied weight's names are stored, it draws the same random mask.
        stored = [
            name for name in structure.tied_names(weight.name) if structure.named[name].stored_as in structure.layout
        ]
        seed = zlib.crc32(os.fsencode(weight.name if weight.tied_to else min(stored)))
        is_layer = weight.is_matrix and weight.role is not Role.TOKEN_TABLE
        depth = self._depths.get(weight.stored_as, 0.0)
        return self._merge(structure.spellings(weight.name), weight, depth, seed, is_layer=is_layer)

    def added(self, weight: Weight) -> Merge:
        """For a weight that inputs bring whole."""
        return self._merge([weight.name], weight, 0.0, 0, is_layer=False)


def depths(names: Sequence[str]) -> tuple[dict[str, float], int]:
    """Where each tensor's block lies in its stack, from 0 to 1; and the most blocks that a stack has."""
    places = {name: place for name in names if (place := block_of(name))}
    last: dict[str, int] = {}
    for stack, block, _ in places.values():
        last[stack] = max(last.get(stack, 0), block)
    found = {name: block / last[stack] if last[stack] else 1.0 for name, (stack, block, _) in places.items()}
    return found, max(last.values(), default=-1) + 1


def _combiner(method: MergeMethod, weight: Weight, *, by_class: bool) -> Combine:
    """The method's own, except for the roles that need more care than a method takes."""
    if by_class:
        return _by_class
    return partial(_variance, method) if weight.role is Role.VARIANCE else method.combine


def _planned(
    method: MergeMethod, merge: Merge, parts: Sequence[PlannedUpdate | None], combine: Combine
) -> PlannedUpdate:
    def combined(updates: list[Update], merge: Merge = merge) -> Update:
        found = iter(updates)
        return as_update(combine(merge, [next(found) if part else Zeros(merge.base) for part in parts]))

    def computed(updates: list[Update], workspace: Workspace) -> Outcome:
        return Outcome(combined(updates, replace(merge, put=workspace.put)))

    present = [part for part in parts if part]
    if method.streams and combine is not _by_class:
        return PlannedUpdate.viewing(present, combined)
    factorings = factoring(merge.base, 2 * len(parts)) if method.factorises and merge.is_layer else Cost()
    return PlannedUpdate.after(present, computed, Cost(merge.base.size) + factorings)


def _variance(method: MergeMethod, merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    """An average of variances is positive. Anything else is merged as ratios, which keeps it so."""
    shares = method.shares(merge)
    if method.interpolates and min(shares) >= 0:
        return method.combine(merge, updates)
    logs = [Mapped(_log_ratio, update, merge.base) for update in updates]
    merged = weighted_sum(logs, shares) if method.interpolates else method.combine(merge, logs)
    return Mapped(lambda _, log, base: base * np.expm1(log), merged, merge.base)


def _log_ratio(_: int, update: Values, base: Values) -> Values:
    return np.log1p(np.divide(update, base, out=np.zeros_like(base), where=base > 0).clip(-1 + 1e-7))  # type: ignore[no-any-return]


def _by_class(merge: Merge, updates: Sequence[Tensor]) -> Tensor:
    """Each class keeps its row whole, whatever the method; experts of one class share theirs."""
    touching = np.maximum(sum((update.matrix() != 0).any(1).astype(int) for update in updates), 1)
    width = merge.base.size // merge.base.shape[0]
    return Mapped(lambda start, total: total / touching[np.arange(start, start + total.size) // width], Sum(*updates))
