"""What the emitters of checkpoints, residuals and adapters have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.checkpoint.writer import FileWriter, MemoryWriter, Slot, Writer
from weightsurgery.engine import stream
from weightsurgery.engine.execute import Step
from weightsurgery.engine.stream import Tally
from weightsurgery.methods.options import Settings
from weightsurgery.methods.plan import Bench, Deferred, Outcome, Surgery


@dataclass(frozen=True)
class Piece:
    """What a step hands back: its figures, and whatever must then be done in order."""

    tally: Tally = field(default_factory=Tally)
    then: Callable[[Any], object] | None = None
    """Called with the leading rank's emitter, so it must pickle."""


class Emitter(ABC):
    """Turns a surgery into one kind of output."""

    is_folder = False
    notes: tuple[str, ...] = ()

    def __init__(self, surgery: Surgery, settings: Settings) -> None:
        self.surgery, self.settings = surgery, settings

    @abstractmethod
    def open(self, stack: ExitStack, draft: Path | None, *, guest: bool = False) -> None:
        """Start the output at `draft`, or in memory. A `guest` joins one that the leading rank has started."""

    @abstractmethod
    def steps(self) -> list[Step[Piece]]:
        """The work that does not wait for a deferred update."""

    @abstractmethod
    def finish(self, name: str, outcome: Outcome, bench: Bench) -> Piece:
        """Take a deferred update, on the thread that computed it."""

    def close(self) -> dict[str, Any]:
        """Complete the output. For one in memory, returns the summary's field that holds it."""
        return {}

    def deferred(self) -> Mapping[str, Deferred]:
        return {name: update for name, update in self.surgery.updates.items() if isinstance(update, Deferred)}


def open_writer(
    stack: ExitStack,
    path: Path | None,
    slots: Mapping[str, Slot],
    metadata: Mapping[str, str],
    **layout: Any,
) -> Writer:
    """`layout` is for `FileWriter`."""
    return stack.enter_context(FileWriter(path, slots, metadata, **layout)) if path else MemoryWriter(slots, metadata)


def chunk_steps(tensor: Tensor, work: Callable[[int, int], Piece], lane: str = "") -> list[Step[Piece]]:
    width = tensor.nbytes // max(tensor.size, 1)
    return [Step(partial(work, low, high), (high - low) * width, lane=lane) for low, high in stream.chunks(tensor)]


def copy_steps(writer: Writer, name: str, tensor: Tensor, lane: str = "", *, finite: bool) -> list[Step[Piece]]:
    def work(start: int, stop: int) -> Piece:
        stream.copy(writer, name, tensor, start, stop, finite=finite)
        return Piece()

    return chunk_steps(tensor, work, lane)
