"""Fills in a partial checkpoint, which holds only the tensors that were trained."""

from dataclasses import replace

from weightsurgery.delta import problems
from weightsurgery.errors import refuse_all
from weightsurgery.model.matching import match
from weightsurgery.model.model import Model
from weightsurgery.model.names import Renames
from weightsurgery.model.structure import as_stored
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.tensors.rearrange import scatter


def fill_in(partial: Model, base: Model, renames: Renames | None = None) -> Model:
    """`base` with the weights of `partial` in place of its own."""
    needed = [name for name, weight in partial.structure.weights.items() if weight.is_trainable]
    matching = match(partial.structure, base.structure, renames, required=needed)
    if not matching.views:
        raise problems.nothing_matches(partial.label, partial.tensors, base.structure)
    pairs = [(view, matching.theirs.named[name]) for name, view in matching.views.items()]
    refuse_all(
        problems.no_counterpart(list(filter(matching.lacks, needed)), partial.label, base.structure)
        + [
            f"{own.name} is {own.shape} in {partial.label} and {view.shape} in {base.label}."
            for view, own in pairs
            if own.shape != view.shape
        ]
    )
    found = scatter(((view, own.tensor) for view, own in pairs), lambda weight: weight)
    values = {weight.name: tensor for weight, tensor in found.items() if isinstance(weight, Weight)}
    by_root = {matching.ours.named[name].root: tensor for name, tensor in reversed(values.items())}
    filled = {
        name: as_stored(view, lambda each: values.get(each.name) or by_root.get(each.root) or each.tensor)
        for name, view in matching.ours.layout.items()
        if any(weight.root in by_root for weight in weights_in(view))
    }
    return replace(
        base,
        label=partial.label,
        name=partial.name,
        tensors={**base.tensors, **filled},
        files={**base.files, **partial.files},
        paths=(*partial.paths, *base.paths),
        opened=(*partial.opened, *base.opened),
        notes=(*partial.notes, *base.notes),
    )
