"""A sink consumes a plan: it writes a format, fills memory, or prepares a live model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from weightsurgery.engine import stream
from weightsurgery.engine.execute import Step
from weightsurgery.engine.plan import Plan
from weightsurgery.engine.stream import Tally
from weightsurgery.engine.work import Outcome, PlannedUpdate, Workspace
from weightsurgery.engine.writer import Region
from weightsurgery.options import Options
from weightsurgery.tensors.tensor import Tensor


@dataclass(frozen=True)
class StepResult:
    """What a step hands back: its figures, and whatever must then be done in the plan's order."""

    tally: Tally = field(default_factory=Tally)
    """Its `update` is the squared norm of what was written. A run in which that stays zero is refused."""
    then: Callable[[Any], object] | None = None
    """Called with the leading rank's sink, so it must pickle."""


@dataclass(frozen=True)
class Job:
    """An update that takes work on its whole layer, and what the sink does with it on the thread that computed it."""

    layer: str
    """Jobs that name the same layer run together, and share a workspace."""
    like: Tensor
    """Any tensor of the update's size."""
    update: PlannedUpdate
    finish: Callable[[Outcome, Workspace], StepResult]


class Sink(ABC):
    """Making one checks that it can hold the plan. The engine then calls `open`, runs the work, and calls `close`."""

    holds_model: ClassVar[bool] = False
    """Whether it holds the whole result, and not only what changed."""
    compresses: ClassVar[bool] = False
    """Whether it honours `--rank` and `--energy`."""
    is_named: ClassVar[bool] = False
    """Whether it honours `--name`."""
    notes: tuple[str, ...] = ()

    def __init__(self, plan: Plan, options: Options) -> None:
        self.plan, self.options = plan, options
        self.rounding: dict[str, tuple[float, float]] = {}
        """For each tensor that was rounded, the squared norms of its update and of its error."""

    def count_rounding(self, name: str, tally: Tally) -> None:
        update, error = self.rounding.get(name, (0.0, 0.0))
        self.rounding[name] = update + tally.update, error + tally.rounding

    @property
    def is_folder(self) -> bool:
        return False

    def open(self, stack: ExitStack, draft: Path | None, *, guest: bool = False) -> None:  # noqa: B027
        """Start the output at `draft`, or in memory. A `guest` joins one that the leading rank has started."""

    def steps(self) -> list[Step[StepResult]]:
        """The work that streams, once the output is open."""
        return []

    @abstractmethod
    def jobs(self) -> list[Job]:
        """The work on whole layers. It is listed before the output is open."""

    def close(self) -> dict[str, Any]:
        """Complete the output. For one in memory, returns the fields of the summary that hold it."""
        return {}


def chunk_steps(tensor: Tensor, work: Callable[[int, int], StepResult], lane: str = "") -> list[Step[StepResult]]:
    """A step for each range in which workers share a tensor."""
    width = tensor.nbytes // max(tensor.size, 1)
    return [Step(partial(work, low, high), (high - low) * width, lane=lane) for low, high in stream.chunks(tensor)]


def copy_steps(region: Region, tensor: Tensor, lane: str = "", *, finite: bool) -> list[Step[StepResult]]:
    def work(start: int, stop: int) -> StepResult:
        stream.copy(region, tensor, start, stop, finite=finite)
        return StepResult()

    return chunk_steps(tensor, work, lane)
