"""The options that the commands share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from weightsurgery.checkpoint import precision
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.locate import CheckpointLike, PathLike
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.pairing import fill_in
from weightsurgery.checkpoint.selection import Globs, Selection
from weightsurgery.engine.device import Device
from weightsurgery.errors import SurgeryError
from weightsurgery.residual.load import open_model

Emit = Literal["checkpoint", "residual", "peft"]


class Options(TypedDict, total=False):
    """Each is the command-line option of the same name."""

    out: PathLike | None
    force: bool
    dry_run: bool
    emit: Emit
    name: str | None
    dtype: str | None
    include: Globs
    exclude: Globs
    copy: Globs
    rename: Mapping[str, str]
    over: CheckpointLike | None
    allow_unrelated: bool
    rank: int | None
    energy: float | None
    lossy: bool
    device: str | Device
    workers: int | None
    distributed: bool
    progress: bool


@dataclass(frozen=True, kw_only=True)
class Settings(Selection):
    """`Options`, checked and with their defaults."""

    out: PathLike | None = None
    force: bool = False
    dry_run: bool = False
    emit: Emit = "checkpoint"
    name: str | None = None
    dtype: str | None = None
    over: CheckpointLike | None = None
    allow_unrelated: bool = False
    rank: int | None = None
    energy: float | None = None
    lossy: bool = False
    device: str | Device = "auto"
    workers: int | None = None
    distributed: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        one_of("emit", self.emit, "checkpoint", "residual", "peft")
        if self.dtype is not None:
            precision.float_code(self.dtype)
        if self.rank is not None and self.energy is not None:
            raise SurgeryError("--rank and --energy both choose the rank. Give one of them.")
        if self.energy is not None and not 0 < self.energy <= 1:
            raise SurgeryError(f"--energy is the share to keep, above 0 and at most 1, not {self.energy}.")
        for option, count in (("rank", self.rank), ("workers", self.workers)):
            if count is not None and count < 1:
                raise SurgeryError(f"--{option} must be at least 1, not {count}.")

    @property
    def float_dtype(self) -> str | None:
        return None if self.dtype is None else precision.float_code(self.dtype)

    @property
    def accepts_loss(self) -> bool:
        return self.lossy or self.rank is not None or self.energy is not None

    @property
    def recorded(self) -> Document:
        """Those that were given and that shape the result."""
        names = ("emit", "dtype", "include", "exclude", "copy", "rename", "allow_unrelated", "rank", "energy", "lossy")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def only_if(self, condition: bool, what: str, *options: str) -> None:
        """Refuse options that would have no effect."""
        for option in options:
            if getattr(self, option) and not condition:
                raise SurgeryError(f"--{option} has an effect only with {what}.")

    def open(self, what: CheckpointLike, role: str) -> Checkpoint:
        """A model, filled in from `over` if that was given."""
        model = open_model(what, role)
        return model if self.over is None else fill_in(model, open_model(self.over, "base"), self.rename)


def one_of(option: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise SurgeryError(f"--{option} must be one of {', '.join(allowed)}, not {value!r}.")


def finite_scale(scale: float) -> None:
    if not math.isfinite(scale):
        raise SurgeryError(f"--scale must be a finite number, not {scale}.")
    if scale == 0:
        raise SurgeryError("With --scale 0 the result would equal the target. Choose another scale.")
