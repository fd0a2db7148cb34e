"""Saves what a training run changed in a live model. All else keeps the base's bytes, names and layout."""

import sys
from collections.abc import Collection
from dataclasses import replace

from weightsurgery.delta.align import delta_on
from weightsurgery.delta.delta import Delta, WeightDelta
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import Change, FineTune
from weightsurgery.delta.layer import Layer
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.delta.update import Update
from weightsurgery.documents import Document
from weightsurgery.engine.plan import Plan
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.checkpoint.reader import ModelLike, open_weights
from weightsurgery.formats.registry import FineTuneLike, load_residual, sink_for
from weightsurgery.model import ties
from weightsurgery.model.configs import Files
from weightsurgery.model.matching import match
from weightsurgery.model.model import Model
from weightsurgery.model.record import record as make_record
from weightsurgery.model.side_files import SideChange
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.ops.in_memory import open_model
from weightsurgery.ops.moving import plan_move
from weightsurgery.ops.perform import perform
from weightsurgery.ops.summary import Summary
from weightsurgery.options import Options, PathLike
from weightsurgery.tensors.arrays import StateDict
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Sum, Updated

_WEIGHTS_FILE = "model.safetensors"


def save_trained(
    base: ModelLike,
    *,
    out: PathLike,
    tensors: StateDict | None = None,
    residual: FineTuneLike | None = None,
    files: Files | None = None,
    start: FineTuneLike | None = None,
    emit: str = "checkpoint",
    name: str = "trained",
    record: Document | None = None,
    as_folder: bool = False,
    partial: bool = False,
    force: bool = False,
) -> Summary:
    """Write what was trained on `base` as a checkpoint, a residual called `name`, or an adapter.

    `tensors` are trained values, by the live model's names; one that the base lacks, or has in another shape, is
    taken whole. `residual` holds trained updates, as of SVFT or a LoRA. `files` are all the result's side files.
    If training began at `open_model(base, residual=start)`, the output holds `start` too.

    A checkpoint has the base's form, unless `as_folder`. A `partial` one has only the trained tensors. A 16-bit base
    is widened to float32, or it would round the training away.
    """
    original = _as_folder(open_model(base)) if as_folder else open_model(base)
    first = None if start is None else load_residual(start)
    trained_on = open_model(original, residual=first)
    learnt, trained_names = _finetune(trained_on, tensors, residual, name)
    delta = delta_on(trained_on, learnt, source=trained_on, may_be_empty=True)
    if first is not None:
        delta = _followed_by(delta_on(original, first, source=original), delta)
    if files is not None:
        delta = replace(delta, files=files)

    plan = replace(plan_move(delta, original, record or make_record("train", {}, {})), precious=True)
    if partial:
        plan = _with_only(plan, trained_names)
    options: Options = {"out": out, "emit": emit, "force": force, "device": "cpu"}
    sink = sink_for(emit)
    if sink.compresses:
        options["rank"] = sys.maxsize  # An adapter keeps all that was trained.
    if sink.holds_model and any(entry.target.dtype in ("F16", "BF16") for entry in delta.weights.values()):
        options["dtype"] = "float32"
    return perform([plan], options)[0]


def _as_folder(model: Model) -> Model:
    return replace(model, form="folder", shards=model.shards or dict.fromkeys(model.tensors, _WEIGHTS_FILE))


class _TrainedTensors(FineTune):
    has_stored_names = False


def _finetune(
    model: Model, tensors: StateDict | None, residual: FineTuneLike | None, name: str
) -> tuple[FineTune, set[str]]:
    """Trained values and updates as one fine-tune of `model`, and the names of the weights that the values are for."""
    updates = None if residual is None else replace(load_residual(residual), name=name, side=SideChange())
    if not tensors:
        if updates is None:
            return _TrainedTensors(name, model, side=SideChange()), set()
        return updates, set()

    live = open_weights(tensors, "trained model")
    values = {own: Change(tensor) for own, tensor in live.tensors.items()}
    finetune = updates or _TrainedTensors(name, live, side=SideChange())
    finetune = replace(finetune, changes={**finetune.changes, **values})
    required = finetune.changes.keys() - values.keys()
    views = match(finetune.structure, model.structure, required=required, is_model=False).views

    changes = dict(finetune.changes)
    for own, tensor in live.tensors.items():
        if own in views and views[own].shape != tensor.shape:
            changes[own] = Change(tensor, replaces=True)
        elif own not in views and any(tied in views for tied in live.structure.tied_names(own)):
            del changes[own]  # The model stores this tensor under another of its names.
    reached = {weight.root for own in values if own in views for weight in weights_in(views[own])}
    return replace(finetune, changes=changes), reached


def _followed_by(first: Delta, second: Delta) -> Delta:
    """One delta on the model of `first`, given that `second` is on the result of `first`."""
    structure = ties.with_all_ties(first.structure) if second.untied else first.structure
    weights, added = dict(first.weights), {**first.added, **second.added}
    for name in sorted(second.weights.keys() | second.untied):
        later = second.weights.get(name)
        if name in structure.named:
            weight = structure.named[name]
            if entry := _combined(weight, first.of(weight), later):
                weights[name] = entry
        elif later and name in added:
            added[name] = _values_after(later)
        elif later:
            raise SurgeryError(f"{name} came with {first.finetune.label}, in a layout that cannot be trained further.")
    finetune = replace(second.finetune, origin=first.finetune.origin, spectral=False)
    untied = first.untied | second.untied
    return replace(first, finetune=finetune, structure=structure, weights=weights, added=added, untied=untied)


def _combined(weight: Weight, earlier: WeightDelta | None, later: WeightDelta | None) -> WeightDelta | None:
    """What happens to a weight through one change and then another."""
    if later is None:
        return earlier
    earlier = earlier or WeightDelta(weight, weight)
    both_only_update = earlier.replacement is None and later.source.shape == weight.shape
    if later.update is None or not both_only_update:
        return WeightDelta(weight, weight, replacement=_values_after(later))
    if earlier.update is None:
        return replace(earlier, update=later.update)
    return replace(earlier, update=_sum(_decoded(earlier.update, weight), _decoded(later.update, later.source)))


def _values_after(entry: WeightDelta) -> Tensor:
    if entry.update is None:
        return entry.replacement or entry.source
    return Updated(entry.source, _decoded(entry.update, entry.source))


def _decoded(update: Update, source: Tensor) -> Update:
    return update.decoded(Layer(source, source)).update


def _sum(first: Update, second: Update) -> Update:
    """As factors where both are, unless the first's are larger than their product and no adapter's."""
    if first.factors and second.factors and (first.stored_size < first.size or first.factors.layer):
        return LowRank.sum([second.factors, first.factors])
    return Dense(Sum(first, second))


def _with_only(plan: Plan, trained: Collection[str]) -> Plan:
    """The plan for a partial checkpoint: the tensors that changed, and those that hold a `trained` weight."""
    layout = {
        stored: view
        for stored, view in plan.layout.items()
        if any(weight.root in trained or plan.output(weight).is_changed for weight in weights_in(view))
    }
    tensors = {stored: tensor for stored, tensor in plan.target.tensors.items() if stored in layout}
    shards = dict.fromkeys(tensors, _WEIGHTS_FILE) if plan.target.form == "folder" else {}
    return replace(plan, layout=layout, target=replace(plan.target, tensors=tensors, shards=shards, indexes=()))
