"""Writes a plan as a checkpoint in the target's form, or as a state dict."""

import json
import re
import shutil
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from weightsurgery import documents
from weightsurgery.engine import stream
from weightsurgery.engine.execute import Step
from weightsurgery.engine.plan import Plan
from weightsurgery.engine.sink import Job, Sink, StepResult, chunk_steps, copy_steps
from weightsurgery.engine.work import Outcome, PlannedUpdate, Workspace
from weightsurgery.engine.writer import MemoryWriter, Region, Slot, Writer
from weightsurgery.errors import SurgeryError, some
from weightsurgery.formats.checkpoint.placing import place, prefix_in
from weightsurgery.formats.safetensors.writer import open_writer
from weightsurgery.formats.torch_file import converted_afterwards
from weightsurgery.linalg.sharing import share
from weightsurgery.model import configs
from weightsurgery.model.record import FILES_KEY, RECORD_KEY
from weightsurgery.model.weight import weights_in
from weightsurgery.options import Options
from weightsurgery.tensors.arrays import unwrap
from weightsurgery.tensors.precision import CODE, FLOATS
from weightsurgery.tensors.tensor import Tensor

# Metadata that vouches for the target's own values would be false of the output's.
_STALE = re.compile(r"hash|sha256|^abra$|^weightsurgery/")


class _Block(NamedTuple):
    """A stretch of a stored tensor that is computed in one go."""

    stored: str
    first: int
    view: Tensor
    base: Tensor
    update: PlannedUpdate | None


class CheckpointSink(Sink):
    holds_model = True

    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan, options)
        self._shards = place(plan.layout, plan.target, plan.files)
        self._files = _with_dtype(plan.files, options.get("dtype"))
        if clash := {*self._shards.values(), *plan.target.indexes} & self._files.keys():
            raise SurgeryError(f"The fine-tune brings a side file named {clash.pop()}, which the weights need.")
        self._blocks = [
            _Block(stored, first, view, plan.base(view), plan.update(view))
            for stored in plan.layout
            for first, view in plan.blocks(stored)
        ]
        self._writers: dict[str, Writer] = {}

    @property
    def is_folder(self) -> bool:
        return self.plan.target.form == "folder"

    def _slot(self, stored: str) -> Slot:
        slot, dtype = self.plan.slot(stored), self.options.get("dtype")
        return slot._replace(dtype=CODE[dtype]) if dtype and slot.dtype in FLOATS else slot

    def open(self, stack: ExitStack, draft: Path | None, *, guest: bool = False) -> None:
        # Metadata under a stored tensor's name would say that it is tied to another.
        kept = self.plan.target.metadata.items()
        metadata = {key: value for key, value in kept if not _STALE.search(key) and key not in self.plan.layout}
        metadata = {"format": "pt", **metadata, RECORD_KEY: documents.compact(self.plan.record)}
        slots: dict[str, dict[str, Slot]] = {}
        for stored, shard in self._shards.items():
            slots.setdefault(shard, {})[stored] = self._slot(stored)
        if self.is_folder:
            target = self.plan.target
            metadata[FILES_KEY] = json.dumps(sorted({*slots, *self._files, *target.extras, *target.indexes}))
        for shard, own in slots.items():
            path, prefix = draft and draft / shard, prefix_in(shard, next(iter(own)))
            if path and shard and not shard.endswith(".safetensors"):
                path = stack.enter_context(converted_afterwards(path, guest=guest))
            self._writers[shard] = open_writer(stack, path, own, metadata, prefix=prefix, guest=guest)
        if draft and self.is_folder and not guest:
            self._write_side_files(draft)

    def _write_side_files(self, folder: Path) -> None:
        target, files = self.plan.target, dict(self._files)
        files |= {index: self._index(index[: index.rfind("/") + 1]) for index in target.indexes}
        for name in (*target.extras, *files):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in files:
                (folder / name).write_bytes(files[name])
            else:
                shutil.copyfile(target.extras[name], folder / name)

    def _index(self, prefix: str) -> bytes:
        """Of the main weights, or of the part with this prefix."""
        homes = {name: shard for name, shard in sorted(self._shards.items()) if prefix_in(shard, name) == prefix}
        size = sum(self._slot(name).nbytes for name in homes)
        weight_map = {name.removeprefix(prefix): shard.removeprefix(prefix) for name, shard in homes.items()}
        return documents.readable({"metadata": {"total_size": size}, "weight_map": weight_map})

    def _region(self, block: _Block) -> Region:
        return self._writers[self._shards[block.stored]].region(block.stored, block.first)

    def steps(self) -> list[Step[StepResult]]:
        steps = []
        for block in self._blocks:
            shard = self._shards[block.stored]
            if block.update is None:
                # The target's own bytes are copied unread, but what a fine-tune brings is checked.
                brought = any(self.plan.output(own).is_changed and own.is_trainable for own in weights_in(block.view))
                steps += copy_steps(self._region(block), block.base, shard, finite=brought)
            elif block.update.ready:
                steps += chunk_steps(block.base, partial(self._add, block, block.update.ready), shard)
        return steps

    def jobs(self) -> list[Job]:
        return [
            Job(weights_in(block.view)[0].root, block.base, block.update, partial(self._finish, block))
            for block in self._blocks
            if block.update and not block.update.ready
        ]

    def _add(self, block: _Block, update: Tensor, start: int, stop: int) -> StepResult:
        exact = all(output.exact for output in self.plan.outputs_in(block.view) if output.update)
        tally = stream.add(self._region(block), block.base, update, start, stop, own_source=exact)
        return self._counted(block, tally)

    def _counted(self, block: _Block, tally: stream.Tally) -> StepResult:
        return StepResult(tally, partial(Sink.count_rounding, name=block.stored, tally=tally))

    def _finish(self, block: _Block, outcome: Outcome, _: Workspace) -> StepResult:
        results = share(lambda chunk: self._add(block, outcome.update, *chunk), stream.chunks(block.base))
        return self._counted(block, sum((result.tally for result in results), stream.Tally()))

    def close(self) -> dict[str, Any]:
        writer, as_torch = self._writers.get(""), self.plan.target.form == "torch"
        if not isinstance(writer, MemoryWriter):
            return {}
        if self.plan.untied and not self._files:
            warnings.warn(
                f"The fine-tune unties {some(self.plan.untied)}. Load the result with assign=True, or a model that "
                "ties these weights will keep only one of them.",
                stacklevel=1,
            )
        state = {name: unwrap(raw, writer.slots[name].dtype, as_torch=as_torch) for name, raw in writer.arrays.items()}
        return {"state_dict": state, "side_files": self._files}


def _with_dtype(files: Mapping[str, bytes], dtype: str | None) -> dict[str, bytes]:
    if dtype is None:
        return dict(files)
    config = configs.config_of(files, "the output")
    return configs.with_config(
        files, configs.rewritten(config, lambda key, value: dtype if key in ("dtype", "torch_dtype") else value)
    )
