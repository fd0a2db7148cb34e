"""An adapter that lies beside a folder's whole weights. transformers loads both, so the model is their sum."""

from dataclasses import replace

from weightsurgery.delta.align import delta_on
from weightsurgery.engine.planning import plan_for
from weightsurgery.engine.work import PlannedUpdate
from weightsurgery.formats.peft.reader import read
from weightsurgery.model.model import Model
from weightsurgery.model.weight import weights_in
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Sum


class _Unrounded(Tensor):
    """A sum that is stored in its base's dtype, and computed with at full precision."""

    def __init__(self, base: Tensor, update: Tensor) -> None:
        super().__init__(base.label, base.dtype, base.shape)
        self._sum = Sum(base, update)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (self._sum,)

    def values(self, start: int, stop: int) -> Values:
        return self._sum.values(start, stop)


def with_its_adapter(model: Model) -> Model:
    """Nothing is computed until a tensor is read."""
    if model.adapter is None:
        return model
    file, model = model.adapter, replace(model, adapter=None)
    delta = delta_on(model, read(file), source=model, may_be_empty=True)
    updates = {name: each.in_target_order(each.update) for name, each in delta.weights.items() if each.update}
    plan = plan_for(delta, {name: PlannedUpdate.of(update) for name, update in updates.items()}, {}, "")
    tensors = {}
    for name, view in plan.layout.items():
        if name in model.tensors and not any(plan.output(weight).is_changed for weight in weights_in(view)):
            tensors[name] = model.tensors[name]
        else:
            base, update = plan.base(view), plan.update(view)
            tensors[name] = _Unrounded(base, update.ready) if update and update.ready else base
    note = f"{model.label} holds whole weights and an adapter. As in transformers, the model is the two together."
    return replace(
        model,
        tensors=tensors,
        files=plan.files,
        aliases={alias: root for alias, root in model.aliases.items() if alias not in plan.untied},
        paths=(*model.paths, *file.paths),
        opened=(*model.opened, *file.opened),
        notes=(*model.notes, note),
    )
