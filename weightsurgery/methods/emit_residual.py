"""Writes a surgery's result as a residual of the target."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from weightsurgery.checkpoint import precision, sidefiles
from weightsurgery.checkpoint.compare import sampled_digest
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.model import Checkpoint, is_weight
from weightsurgery.checkpoint.tensor import MemoryTensor, Tensor, not_finite
from weightsurgery.checkpoint.writer import MemoryWriter, Slot
from weightsurgery.engine import stream
from weightsurgery.engine.cost import Cost
from weightsurgery.engine.execute import Step
from weightsurgery.engine.stream import Tally
from weightsurgery.errors import SurgeryError
from weightsurgery.linalg.arrays import energy, product_energy
from weightsurgery.methods.emitter import Emitter, Piece, chunk_steps, copy_steps, open_writer
from weightsurgery.methods.options import Settings
from weightsurgery.methods.plan import Bench, Deferred, Outcome, Surgery
from weightsurgery.residual import native
from weightsurgery.residual.load import load_residual
from weightsurgery.residual.model import Residual
from weightsurgery.residual.updates import LowRank, Update


class ResidualEmitter(Emitter):
    """Dense updates stream into slots. The others, whose kind and size come out of the work, are appended."""

    def __init__(self, surgery: Surgery, settings: Settings) -> None:
        super().__init__(surgery, settings)
        if settings.dtype not in (None, "float32"):
            raise SurgeryError("A residual keeps its updates in float32 or better. Drop --dtype.")
        target, baggage = surgery.target, surgery.baggage
        self._residual = Residual(
            settings.name or surgery.name,
            target,
            whole=baggage.whole,
            replaced=frozenset(baggage.whole.keys() & target.tensors.keys()),
            new_rows=baggage.new_rows,
            untied=baggage.untied,
            side=sidefiles.changes(target.files, baggage.files),
            spectral=surgery.spectral,
            record=surgery.record,
        )
        self._dense = {n: u for n, u in surgery.updates.items() if isinstance(u, Tensor) and not isinstance(u, LowRank)}
        self._misses: stream.Misses = []

    def deferred(self) -> dict[str, Deferred]:
        """A computed update is held whole until it is appended."""
        return {
            name: replace(u, cost=u.cost + Cost(4 * self.surgery.base(name).size))
            if isinstance(u, Deferred)
            else Deferred.of(u)
            for name, u in self.surgery.updates.items()
            if name not in self._dense
        }

    def open(self, stack: ExitStack, draft: Path | None, *, guest: bool = False) -> None:
        self._entries, self._rest = native.encode_rest(self._residual)
        slots = {key: Slot(tensor.dtype, tensor.shape) for key, tensor in self._rest.items()}
        for name, update in self._dense.items():
            self._entries[name] = native.encode(name, update, sampled_digest(self.surgery.base(name)))[0]
            slots[native.key("dense", name)] = Slot(precision.working(update.dtype), update.shape)
        spare = sum(map(native.header_room, self.surgery.updates))
        self._writer = open_writer(
            stack, draft, slots, native.metadata(self._residual, self._entries), spare=spare, guest=guest
        )

    def steps(self) -> list[Step[Piece]]:
        steps = [s for key, t in self._rest.items() for s in copy_steps(self._writer, key, t, finite=is_weight(key, t))]
        return steps + [s for name, u in self._dense.items() for s in chunk_steps(u, partial(self._store, name, u))]

    def _store(self, name: str, update: Tensor, start: int, stop: int) -> Piece:
        source = self.surgery.base(name) if name in self.surgery.own_source else None
        tally, misses = stream.store(self._writer, native.key("dense", name), update, start, stop, source)
        return Piece(tally, partial(ResidualEmitter._keep_exact, name=name, misses=misses, last=stop == update.size))

    def _keep_exact(self, name: str, misses: stream.Misses, *, last: bool) -> None:
        self._misses += misses
        if last and self._misses:
            for part, pieces in zip(("exact_at", "exact"), zip(*self._misses, strict=True), strict=True):
                self._writer.add(native.key(part, name), MemoryTensor(name, np.concatenate(pieces)))
            self._misses = []

    def finish(self, name: str, outcome: Outcome, bench: Bench) -> Piece:
        update: Update = (outcome.compact and outcome.compact()) or outcome.update
        entry, parts = native.encode(name, update, sampled_digest(self.surgery.base(name)))
        parts = {key: _in_memory(part) for key, part in parts.items()}
        values = [part.shared().reshape(part.shape) for part in parts.values()]
        size = product_energy(*values) if entry["kind"] == "lowrank" else energy(values[0])
        return Piece(Tally(update=size), partial(ResidualEmitter._append, name=name, entry=entry, parts=parts))

    def _append(self, name: str, entry: Document, parts: native.Parts) -> None:
        self._entries[name] = entry
        for key, part in parts.items():
            self._writer.add(key, part)

    def close(self) -> dict[str, Any]:
        writer = self._writer
        writer.metadata = native.metadata(self._residual, self._entries)
        if not isinstance(writer, MemoryWriter):
            return {}
        tensors = {key: MemoryTensor(key, raw, writer.slots[key].dtype) for key, raw in writer.arrays.items()}
        name = self._residual.name
        return {
            "residual": load_residual(
                Checkpoint(f"the residual {name}", name, "numpy", tensors, metadata=writer.metadata)
            )
        }


def _in_memory(tensor: Tensor) -> Tensor:
    if tensor.dtype not in precision.FLOATS:
        return tensor
    values = tensor.shared()
    if not precision.fits(values, precision.working(tensor.dtype)):
        raise not_finite(tensor)
    return MemoryTensor(tensor.label, values.reshape(tensor.shape))
