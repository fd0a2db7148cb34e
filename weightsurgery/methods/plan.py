"""A surgery: everything that will happen to one target, known and checked before any of it is done."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.locate import PathLike
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.checkpoint.writer import FileWriter, MemoryWriter, Slot, Writer
from weightsurgery.engine import stream
from weightsurgery.engine.cost import Cost
from weightsurgery.engine.execute import Step
from weightsurgery.engine.stream import Tally
from weightsurgery.linalg.arrays import Put
from weightsurgery.methods.options import Settings
from weightsurgery.residual.transfer import Baggage
from weightsurgery.residual.transport import Layer
from weightsurgery.residual.updates import AdapterLayer, Update


class Bench:
    """Where one tensor's linear algebra is done. Surgeries that run together share its layers."""

    def __init__(self, put: Put) -> None:
        self.put = put
        self._layers: dict[tuple[str, str], Layer] = {}

    def layer(self, source: Tensor, target: Tensor) -> Layer:
        return self._layers.setdefault((source.label, target.label), Layer(source, target, self.put))


@dataclass(frozen=True)
class Outcome:
    update: Tensor
    tally: Tally = field(default_factory=Tally)
    compact: Callable[[], Update | None] | None = None
    """Makes a smaller form of the same update for a residual file, if there is one."""


@dataclass(frozen=True)
class Deferred:
    """An update that takes passes over its whole tensor before any of it can be written."""

    compute: Callable[[Bench], Outcome]
    cost: Cost

    @classmethod
    def of(cls, update: "Tensor | Deferred") -> "Deferred":
        return update if isinstance(update, Deferred) else cls(lambda _: Outcome(update), Cost())


@dataclass(frozen=True)
class Surgery:
    target: Checkpoint
    updates: Mapping[str, Tensor | Deferred]
    baggage: Baggage
    record: Document
    stem: str
    """The output's name, if the user gives none."""
    name: str
    """Likewise, an emitted residual's."""
    inputs: tuple[Path, ...] = ()
    own_source: frozenset[str] = frozenset()
    """The tensors whose update was made on this very tensor, so that the tuned values can be had exactly."""
    adapter_layers: Mapping[str, AdapterLayer] = field(default_factory=dict)
    spectral: bool = False
    guarded: bool = True
    """Whether it is an error if the update is zero, or is mostly lost to rounding."""
    reports_distance: bool = False
    precious: bool = False
    """The result was trained, and cannot be recomputed."""
    out: PathLike | None = None

    def base(self, name: str) -> Tensor:
        """The target's tensor that an update is added to."""
        return self.target.tensors[self.baggage.untied.get(name, name)]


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
