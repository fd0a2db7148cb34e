"""Writes the gauge-fixed SVD of a checkpoint's layers."""

from contextlib import ExitStack
from functools import partial
from typing import Unpack

from weightsurgery.checkpoint import documents, precision
from weightsurgery.checkpoint.locate import CheckpointLike
from weightsurgery.checkpoint.model import RECORD_KEY, is_weight, record
from weightsurgery.checkpoint.statedict import unwrap
from weightsurgery.checkpoint.tensor import Shape, Tensor, is_matrix, matrix_shape, not_finite
from weightsurgery.checkpoint.writer import MemoryWriter, Slot, Writer
from weightsurgery.engine import execute
from weightsurgery.engine.cost import factoring, total
from weightsurgery.engine.device import choose
from weightsurgery.errors import SurgeryError
from weightsurgery.linalg.arrays import Put, to_numpy
from weightsurgery.linalg.svd import gauge_fixed_svd
from weightsurgery.methods.emitter import open_writer
from weightsurgery.methods.options import Options, Settings
from weightsurgery.methods.outputs import destination
from weightsurgery.methods.summary import Summary
from weightsurgery.residual.matrices import upright


def decompose(checkpoint: CheckpointLike, **options: Unpack[Options]) -> Summary:
    """Store each matrix W = U diag(S) Vᵀ as `<name>.U` (m, k), `<name>.S` (k,) and `<name>.V` (n, k); k ≤ `rank`."""
    settings = Settings(**options)
    settings.only_if(False, "the commands that move, extract or merge", "distributed")
    model = settings.open(checkpoint, "checkpoint")
    settings.check(model.tensors)
    layers = {n: t for n, t in model.tensors.items() if is_weight(n, t) and is_matrix(t.shape) and settings.keeps(n)}
    if not layers:
        raise SurgeryError(f"{model.label} has no matrix among the selected tensors, so there is nothing to decompose.")
    slots = {
        f"{name}.{part}": Slot(settings.float_dtype or precision.working(tensor.dtype), shape)
        for name, tensor in layers.items()
        for part, shape in _shapes(tensor, settings.rank).items()
    }
    place = destination(settings.out, f"{model.stem}.svd", model, model.paths, force=settings.force)
    costs = {name: factoring(tensor, 2) for name, tensor in layers.items()}
    device = choose(settings.device, total(costs.values()).operations)
    state = None
    if not settings.dry_run:
        made = record("decompose", settings.recorded, {"checkpoint": model.identity})
        with ExitStack() as stack:
            draft = stack.enter_context(place.staged()) if place else None
            writer = open_writer(stack, draft, slots, {RECORD_KEY: documents.compact(made)})
            stack.enter_context(device.ready())
            steps = [device.step(partial(_write, writer, n, t), t.nbytes, costs[n]) for n, t in layers.items()]
            execute.gather(steps, workers=settings.workers, progress=settings.progress)
        if isinstance(writer, MemoryWriter):
            state = {n: unwrap(raw, slots[n].dtype, as_torch=model.form == "torch") for n, raw in writer.arrays.items()}
    out = place.path if place else None
    return Summary(
        "decompose", out, added=len(slots), options=settings.recorded, dry_run=settings.dry_run, state_dict=state
    )


def _shapes(tensor: Tensor, rank: int | None) -> dict[str, Shape]:
    rows, columns = matrix_shape(tensor.shape)
    k = min(rows, columns, rank or rows)
    return {"U": (rows, k), "S": (k,), "V": (columns, k)}


def _write(writer: Writer, name: str, tensor: Tensor, put: Put) -> None:
    basis = gauge_fixed_svd(upright(tensor, put))
    u, v = basis.sides
    for part, factor in (("U", u), ("S", [basis.s]), ("V", v)):
        slot, written = writer.slots[f"{name}.{part}"], 0
        for panel in factor:
            values = to_numpy(panel[..., : slot.shape[-1]]).flatten()
            if not precision.fits(values, slot.dtype):
                raise not_finite(tensor, dtype=slot.dtype)
            writer.write(f"{name}.{part}", written, precision.narrow(values, slot.dtype))
            written += values.size
