"""The steps that all commands which move a fine-tune share: opening, aligning, and planning each weight's update."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from weightsurgery.delta.align import delta_on
from weightsurgery.delta.delta import Delta, WeightDelta
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import FineTune
from weightsurgery.delta.layer import Layer
from weightsurgery.delta.relatedness import require_own_base, require_related
from weightsurgery.delta.transport import ADDITION, Transport
from weightsurgery.delta.update import Update
from weightsurgery.delta.variance import VarianceUpdate
from weightsurgery.documents import Document
from weightsurgery.engine.cost import factoring
from weightsurgery.engine.execute import helpers
from weightsurgery.engine.plan import Plan
from weightsurgery.engine.planning import plan_for
from weightsurgery.engine.stream import Tally
from weightsurgery.engine.work import Outcome, PlannedUpdate, Workspace
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.registry import open_model
from weightsurgery.model.model import Model
from weightsurgery.model.selection import Selection
from weightsurgery.model.weight import Role, Weight
from weightsurgery.options import Options


def open_input(what: ModelLike, role: str, options: Options) -> Model:
    """A model, filled in from `over` if the options have that."""
    return open_model(what, role, over=options.get("over"), rename=options.get("rename"))


def deltas_on(
    target: Model,
    finetunes: Sequence[FineTune],
    source: Model,
    options: Options,
    *,
    together: bool = False,
    must_be_related: bool = True,
) -> list[Delta]:
    """Each fine-tune, checked and aligned. If they go `together`, each sees the earlier ones' side files."""
    selection, target = Selection.of(options), target.without_strays(source)
    if selection.has_globs or selection.rename:
        selection.check(source.structure.all_names, target.structure.all_names, *(each.names for each in finetunes))
    deltas: list[Delta] = []
    for finetune in finetunes:
        files = deltas[-1].files if together and deltas else None
        with helpers(options.get("workers")):
            delta = delta_on(target, finetune, source=source, selection=selection, files=files, may_be_empty=together)
        if not options.get("allow_unrelated"):
            require_own_base(finetune, source)
            if must_be_related:
                require_related(delta, source, deltas[-1] if deltas else None)
        deltas.append(delta)
    return deltas


def plan_move(delta: Delta, source: Model, record: Document, transport: Transport = ADDITION, scale: float = 1) -> Plan:
    """The plan that adds one fine-tune to the model that its delta is aligned with."""
    target, finetune = delta.model, delta.finetune
    updates = planned_updates(delta, transport, scale)
    entries = delta.weights.items()
    exact = {name for name, each in entries if name in updates and updates[name].ready and _is_own_source(each)}
    plan = plan_for(delta, updates, record, f"{target.stem}+{finetune.origin.stem}", exact, delta.adapter_layers)
    spectral = finetune.spectral and (transport.keeps_bands or source is target)
    return replace(plan, inputs=(*source.paths, *plan.inputs), moves=source is not target, spectral=spectral)


def _is_own_source(entry: WeightDelta) -> bool:
    return Layer(entry.source, entry.target).identical


def planned_updates(delta: Delta, transport: Transport, scale: float) -> dict[str, PlannedUpdate]:
    """What the method makes of each of the delta's updates, in the target's order of rows."""
    return {
        name: _planned(delta.structure.named[name], entry, entry.update, transport, scale)
        for name, entry in delta.weights.items()
        if entry.update
    }


def _planned(weight: Weight, entry: WeightDelta, update: Update, transport: Transport, scale: float) -> PlannedUpdate:
    if weight.role is Role.VARIANCE:
        return PlannedUpdate.of(Dense(VarianceUpdate(entry.target, entry.source, update, scale)))
    update, transport = update.scaled(scale), transport if weight.is_matrix else ADDITION
    if update.streams and transport.is_addition(Layer(entry.source, entry.target)):
        return PlannedUpdate.of(entry.in_target_order(update))
    return PlannedUpdate(partial(_moved, entry, update, transport), factoring(entry.source, transport.factorizations))


def _moved(entry: WeightDelta, update: Update, transport: Transport, workspace: Workspace) -> Outcome:
    moved = transport.move(update, workspace.layer(entry.source, entry.target))
    tally = Tally(shrinkage=moved.shrinkage, departure=moved.departure, unrotated=moved.unrotated)
    return Outcome(entry.in_target_order(moved.update), tally, moved.compact if entry.rows is None else None)
