"""Writes trained tensors through weightsurgery's engine, so that everything else keeps its bytes and names."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trainers.loop import Trained
from weightsurgery.documents import Document
from weightsurgery.model.model import Checkpoint, Files
from weightsurgery.model.names import match
from weightsurgery.tensors.arrays import wrap
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.errors import SurgeryError, some
from weightsurgery.ops.move import plan_move
from weightsurgery.options import Emit, Settings
from weightsurgery.ops.perform import perform
from weightsurgery.delta.finetune import Residual
from weightsurgery.delta.align import line_up


@dataclass(frozen=True)
class Training:
    """What a training command reports."""

    out: Path
    run: Trained
    details: Document
    notes: tuple[str, ...] = ()

    def as_json(self) -> Document:
        return {"out": str(self.out), **vars(self.run), **self.details, "notes": self.notes}


def as_stored(tensors: Mapping[str, torch.Tensor], names: Mapping[str, str], base: Checkpoint) -> dict[str, Tensor]:
    """A live model's tensors under `base`'s names. `names` are its names on disk; a tied tensor needs only one."""
    pairs = match([names[name] for name in tensors if name in names], base).pairs
    stored = {pairs[names[name]]: tensor for name, tensor in tensors.items() if names.get(name) in pairs}
    placed = {tensor.data_ptr() for tensor in stored.values()}
    if lost := [name for name, tensor in tensors.items() if tensor.data_ptr() not in placed]:
        raise SurgeryError(f"{base.label} stores {some(lost)} in a form that trained values cannot be written back to.")
    return {name: wrap(tensor, f"The trained {name}") for name, tensor in stored.items()}


def write(residual: Residual, base: Checkpoint, made: Document, *, out: Path, emit: Emit, force: bool) -> None:
    """Write base + residual, or the residual. A 16-bit base is widened, or it would round the training away."""
    narrow = any(base.tensors[name].dtype in ("F16", "BF16") for name in residual.names if name in base.tensors)
    dtype = "float32" if narrow and emit == "checkpoint" else None
    rank = sys.maxsize if emit == "peft" else None  # An adapter keeps all that was trained.
    settings = Settings(out=out, force=force, emit=emit, dtype=dtype, rank=rank, device="cpu")
    surgery = plan_move(
        line_up(residual, source=base, target=base, selection=settings), base, base, "addition", 1, made
    )
    perform([replace(surgery, precious=True)], settings)


def tuned(base: Checkpoint, name: str, whole: Mapping[str, Tensor], files: Files) -> Residual:
    """Trained tensors and side files as a fine-tune of `base`."""
    origin = replace(base, label="the trained model", tensors=whole, files=files, paths=())
    return Residual(name, origin, whole=whole, is_checkpoint=True)
