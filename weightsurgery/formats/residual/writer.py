"""Writes a plan as a residual of the target."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from weightsurgery.delta.band import Band
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.delta.update import Update
from weightsurgery.documents import Document
from weightsurgery.engine import stream
from weightsurgery.engine.cost import Cost
from weightsurgery.engine.execute import Step
from weightsurgery.engine.plan import Output, Plan
from weightsurgery.engine.sink import Job, Sink, StepResult, chunk_steps, copy_steps
from weightsurgery.engine.stream import Tally
from weightsurgery.engine.work import Outcome, PlannedUpdate, Workspace
from weightsurgery.engine.writer import MemoryWriter, Slot
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.residual import encoding
from weightsurgery.formats.residual.encoding import Parts
from weightsurgery.formats.residual.reader import key, read
from weightsurgery.formats.safetensors.writer import open_writer
from weightsurgery.model.model import Model
from weightsurgery.model.roles import is_trainable
from weightsurgery.model.structure import as_stored
from weightsurgery.model.weight import Weight
from weightsurgery.options import Options
from weightsurgery.tensors import precision
from weightsurgery.tensors.compare import sampled_digest, whole_digest
from weightsurgery.tensors.tensor import MemoryTensor, Tensor, not_finite
from weightsurgery.tensors.views import Zeros, as_real


class ResidualSink(Sink):
    """Dense updates stream into slots. The others, whose kind and size come out of the work, are appended."""

    is_named = True

    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan, options)
        if options.get("dtype") not in (None, "float32"):
            raise SurgeryError("A residual keeps its updates in float32 or better. Drop --dtype.")
        self._name = options.get("name") or plan.name
        self._entries: dict[str, Document] = {}
        self._digests: dict[str, Document] = {}
        self._fixed = Parts()
        """The tensors that are at hand already."""
        self._updates: dict[str, tuple[Weight, PlannedUpdate]] = {}
        for name, output in plan.outputs.items():
            self._take(name, output)
        self._fixed |= encoding.encode_side(plan.side)
        ready = {name: update.ready for name, (_, update) in self._updates.items()}
        self._dense = {name: update for name, update in ready.items() if update and encoding.is_stored_densely(update)}
        self._misses: stream.Misses = []

    def _take(self, name: str, output: Output) -> None:
        if output.original is None:
            replaces = name in self.plan.target.structure.named or name in self.plan.untied
            values = output.base if replaces else as_stored(self.plan.layout[name], lambda _: output.base)
            self._entries[name], parts = encoding.encode_whole(name, values, replaces=replaces)
            self._fixed |= parts
        elif output.update or name in self.plan.untied:  # The format lists an untied name by its update.
            self._updates[name] = output.original, output.update or _no_update(output.original)
        if output.new_rows:
            self._fixed |= encoding.encode_rows(name, output.new_rows)

    def _metadata(self) -> dict[str, str]:
        plan = self.plan
        entries = {name: entry | self._digests.get(name, {}) for name, entry in self._entries.items()}
        return encoding.metadata(plan.record, entries, name=self._name, spectral=plan.spectral, untied=plan.untied)

    def open(self, stack: ExitStack, draft: Path | None, *, guest: bool = False) -> None:
        slots = {name: Slot(tensor.dtype, tensor.shape) for name, tensor in self._fixed.items()}
        for name, update in self._dense.items():
            self._entries[name], _ = encoding.encode_update(name, update, sampled_digest(self._updates[name][0]))
            slots[key("dense", name)] = Slot(update.dtype, update.shape)
        spare = sum(map(encoding.header_room, self._updates))
        self._writer = open_writer(stack, draft, slots, self._metadata(), spare=spare, guest=guest)

    def steps(self) -> list[Step[StepResult]]:
        steps = [Step(partial(self._digest, name), update.nbytes) for name, update in self._dense.items()]
        for name, tensor in self._fixed.items():
            steps += copy_steps(self._writer.region(name), as_real(tensor), finite=is_trainable(name, tensor))
        for name, update in self._dense.items():
            steps += chunk_steps(update, partial(self._store, name, update))
        return steps

    def _store(self, name: str, update: Update, start: int, stop: int) -> StepResult:
        output, region = self.plan.outputs[name], self._writer.region(key("dense", name))
        tally, misses = stream.store(region, update, start, stop, output.original if output.exact else None)
        return StepResult(tally, partial(ResidualSink._keep_exact, name=name, misses=misses, last=stop == update.size))

    def _digest(self, name: str) -> StepResult:
        digest = whole_digest(self._updates[name][0])
        return StepResult(then=partial(ResidualSink._keep_digest, name=name, digest=digest))

    def _keep_digest(self, name: str, digest: str) -> None:
        self._digests[name] = {"source_all": digest}

    def _keep_exact(self, name: str, misses: stream.Misses, *, last: bool) -> None:
        self._misses += misses
        if last and self._misses:
            for part, pieces in zip(("exact_at", "exact"), zip(*self._misses, strict=True), strict=True):
                self._writer.add(key(part, name), MemoryTensor(name, np.concatenate(pieces)))
            self._misses = []

    def jobs(self) -> list[Job]:
        jobs = []
        for name, (original, update) in self._updates.items():
            if name not in self._dense:
                held = Cost() if update.ready else Cost(4 * original.size)  # It is held whole until it is appended.
                planned = replace(update, cost=update.cost + held)
                jobs.append(Job(original.root, original, planned, partial(self._finish, name, original)))
        return jobs

    def _finish(self, name: str, original: Tensor, outcome: Outcome, _: Workspace) -> StepResult:
        update = (outcome.compact and outcome.compact()) or outcome.update
        if encoding.is_stored_densely(update):
            update = Dense(_in_memory(update))
        entry, parts = encoding.encode_update(name, update, sampled_digest(original))
        if entry["kind"] != Band.kind:  # A band's own digest covers every value.
            entry["source_all"] = whole_digest(original)
        parts = {stored: _in_memory(part) for stored, part in parts.items()}
        append = partial(ResidualSink._append, name=name, entry=entry, parts=parts)
        return StepResult(Tally(update=update.energy()), append)

    def _append(self, name: str, entry: Document, parts: Parts) -> None:
        self._entries[name] = entry
        for stored, part in parts.items():
            self._writer.add(stored, part)

    def close(self) -> dict[str, Any]:
        writer = self._writer
        writer.metadata = self._metadata()
        if not isinstance(writer, MemoryWriter):
            return {}
        tensors = {name: MemoryTensor(name, raw, writer.slots[name].dtype) for name, raw in writer.arrays.items()}
        file = Model(f"the residual {self._name}", self._name, "numpy", tensors, metadata=writer.metadata)
        return {"residual": read(file)}


def _no_update(weight: Weight) -> PlannedUpdate:
    return PlannedUpdate.of(LowRank.zero(weight) if weight.is_matrix else Dense(Zeros(weight)))


def _in_memory(tensor: Tensor) -> Tensor:
    values = tensor.shared()
    if not precision.fits(values, precision.working(tensor.dtype)):
        raise not_finite(tensor)
    return MemoryTensor(tensor.label, values.reshape(tensor.shape))
