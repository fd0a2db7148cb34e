"""Writes the gauge-fixed SVD of a checkpoint's layers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Unpack

from weightsurgery.delta.dense import Dense
from weightsurgery.engine.cost import factoring
from weightsurgery.engine.plan import Output, Plan
from weightsurgery.engine.work import Outcome, PlannedUpdate, Workspace
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.linalg.arrays import to_numpy
from weightsurgery.linalg.panels import Panels
from weightsurgery.model.model import Model
from weightsurgery.model.record import record
from weightsurgery.model.selection import Selection
from weightsurgery.model.weight import Role, Weight
from weightsurgery.ops.moving import open_input
from weightsurgery.ops.perform import perform
from weightsurgery.ops.summary import Summary
from weightsurgery.options import DecomposeOptions, checked, recorded
from weightsurgery.tensors import precision
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Shape, Tensor, matrix_shape
from weightsurgery.tensors.views import Zeros, by_rows


def decompose(checkpoint: ModelLike, **options: Unpack[DecomposeOptions]) -> Summary:
    """Store each matrix W = U diag(S) Vᵀ as `<name>.U` (m, k), `<name>.S` (k,) and `<name>.V` (n, k); k ≤ `rank`."""
    given = checked(options, DecomposeOptions, "decompose", emit="checkpoint")
    model, selection = open_input(checkpoint, "checkpoint", given), Selection.of(given)
    structure = model.structure
    selection.check(structure.all_names)
    stored = (weight for weight in structure.named.values() if weight.stored_as in model.tensors)
    layers = [weight for weight in stored if weight.is_matrix and selection.keeps(*structure.spellings(weight.name))]
    if not layers:
        raise SurgeryError(f"{model.label} has no matrix among the selected tensors, so there is nothing to decompose.")
    factors = [each for layer in layers for each in _factors(layer, given.get("rank"))]
    plan = Plan(
        Model(model.label, model.name, model.form if model.in_memory else "file", {}),
        outputs={weight.name: output for weight, output in factors},
        layout={weight.name: weight for weight, _ in factors},
        record=record("decompose", recorded(given), {"checkpoint": model.identity}),
        stem=f"{model.stem}.svd",
        inputs=model.paths,
        opened=model.opened,
        notes=model.notes,
        guarded=False,
    )
    return replace(perform([plan], given)[0], lost_to_rounding=None)


def _factors(layer: Weight, rank: int | None) -> Iterator[tuple[Weight, Output]]:
    """U, S and V, each as an update of zeros. They name the layer as their root, so that one SVD serves all three."""
    rows, columns = matrix_shape(layer.shape)
    k = min(rows, columns, rank or rows)
    for part, shape in {"U": (rows, k), "S": (k,), "V": (columns, k)}.items():
        zeros = Zeros(layer, shape, precision.working(layer.dtype))
        update = PlannedUpdate(partial(_factor, layer, part, shape), factoring(layer, 2))
        yield Weight(f"{layer.name}.{part}", zeros, Role.MATRIX, tied_to=layer.name), Output(zeros, update=update)


def _factor(layer: Weight, part: str, shape: Shape, workspace: Workspace) -> Outcome:
    basis = workspace.layer(layer, layer).exact_basis
    factor = dict(zip("UVS", (*basis.sides, Panels.of(basis.s[None])), strict=True))[part]
    return Outcome(Dense(_LeadingColumns(layer.label, factor, shape)))


class _LeadingColumns(Tensor):
    """The first columns of a float64 matrix that is computed by rows."""

    def __init__(self, label: str, matrix: Panels, shape: Shape) -> None:
        super().__init__(label, "F64", shape)
        self._open = matrix.open()

    def _rows(self, first: int, last: int) -> Values:
        return to_numpy(self._open(slice(first, last))[:, : self.shape[-1]]).copy()

    def values(self, start: int, stop: int) -> Values:
        return by_rows(self._rows, self.shape[-1], start, stop)
