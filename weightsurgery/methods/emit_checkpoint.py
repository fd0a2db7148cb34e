"""Writes a surgery's result as a checkpoint in the target's form."""

import re
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from weightsurgery.checkpoint import documents
from weightsurgery.checkpoint.folder import module_of
from weightsurgery.checkpoint.model import RECORD_KEY, is_weight
from weightsurgery.checkpoint.precision import FLOATS
from weightsurgery.checkpoint.statedict import unwrap
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.checkpoint.writer import MemoryWriter, Slot, Writer
from weightsurgery.engine import stream
from weightsurgery.engine.execute import Step
from weightsurgery.errors import SurgeryError
from weightsurgery.linalg.sharing import share
from weightsurgery.methods.emitter import Emitter, Piece, chunk_steps, copy_steps, open_writer
from weightsurgery.methods.landing import Landing
from weightsurgery.methods.options import Settings
from weightsurgery.methods.plan import Bench, Outcome, Surgery

# Metadata that vouches for the target's own values would be false of the output's.
_STALE = re.compile(r"hash|sha256|^abra$")


class CheckpointEmitter(Emitter):
    def __init__(self, surgery: Surgery, settings: Settings) -> None:
        super().__init__(surgery, settings)
        target = surgery.target
        self.is_folder = target.form == "folder"
        self._landing = Landing(surgery, settings.dtype)
        last = max(target.shards.values(), default="")
        self._shard = {name: target.shards.get(name, last) for name in self._landing.tensors}
        if self.is_folder:
            self._shard |= {name: f"{module_of(name)}/model.safetensors" for name in self._shard if module_of(name)}
        self._writers: dict[str, Writer] = {}
        if clash := {*self._shard.values(), target.index} & self._landing.files.keys():
            raise SurgeryError(f"The fine-tune brings a side file named {clash.pop()}, which the weights need.")

    def _slot(self, tensor: Tensor) -> Slot:
        return Slot(self.settings.float_dtype or tensor.dtype if tensor.dtype in FLOATS else tensor.dtype, tensor.shape)

    def open(self, stack: ExitStack, draft: Path | None, *, guest: bool = False) -> None:
        target = self.surgery.target
        kept = {key: value for key, value in target.metadata.items() if not _STALE.search(key)}
        kept = {key: value for key, value in kept.items() if key not in self.surgery.baggage.untied}
        metadata = {"format": "pt", **kept, RECORD_KEY: documents.compact(self.surgery.record)}
        slots: dict[str, dict[str, Slot]] = {}
        for name, tensor in self._landing.tensors.items():
            slots.setdefault(self._shard[name], {})[name] = self._slot(tensor)
        for shard, own in slots.items():
            self._writers[shard] = open_writer(
                stack, draft and draft / shard, own, metadata, prefix=shard[: shard.rfind("/") + 1], guest=guest
            )
        if draft and self.is_folder and not guest:
            files = dict(self._landing.files)
            if target.index:
                size = sum(slot.nbytes for own in slots.values() for slot in own.values())
                index = {
                    "metadata": {"total_size": size},
                    "weight_map": {name: shard for name, shard in sorted(self._shard.items()) if "/" not in shard},
                }
                files[target.index] = documents.readable(index)
            for name in (*target.extras, *files):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                if name in files:
                    (draft / name).write_bytes(files[name])
                else:
                    shutil.copyfile(target.extras[name], draft / name)

    def steps(self) -> list[Step[Piece]]:
        steps = []
        for name, tensor in self._landing.tensors.items():
            update, shard = self.surgery.updates.get(name), self._shard[name]
            if isinstance(update, Tensor):
                steps += chunk_steps(tensor, partial(self._add, name, self._landing.place(name, update)), shard)
            elif update is None:
                brought = tensor is not self.surgery.target.tensors.get(name) and is_weight(name, tensor)
                steps += copy_steps(self._writers[shard], name, tensor, shard, finite=brought)
        return steps

    def _add(self, name: str, update: Tensor, start: int, stop: int) -> Piece:
        writer, base = self._writers[self._shard[name]], self._landing.tensors[name]
        return Piece(stream.add(writer, name, base, update, start, stop, own_source=name in self.surgery.own_source))

    def finish(self, name: str, outcome: Outcome, bench: Bench) -> Piece:
        update = self._landing.place(name, outcome.update)
        pieces = share(lambda chunk: self._add(name, update, *chunk), stream.chunks(update))
        return Piece(sum((piece.tally for piece in pieces), stream.Tally()))

    def close(self) -> dict[str, Any]:
        writer, as_torch = self._writers.get(""), self.surgery.target.form == "torch"
        if not isinstance(writer, MemoryWriter):
            return {}
        state = {name: unwrap(raw, writer.slots[name].dtype, as_torch=as_torch) for name, raw in writer.arrays.items()}
        return {"state_dict": state, "side_files": self._landing.files}
