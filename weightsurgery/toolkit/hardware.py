"""The machine's devices and cores, as the commands use them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from weightsurgery.engine.device import choose
from weightsurgery.engine.execute import Step, gather

Result = TypeVar("Result")


def torch_device(request: str) -> str:
    """The first device that a value of `--device` names, as torch spells it. One that is absent is refused."""
    return next(iter(choose(request, 0).names), "cpu")


def run_in_threads(jobs: Sequence[tuple[Callable[[], Result], int]], *, progress: bool = False) -> list[Result]:
    """The jobs' results, in order. Each job is a function, and the bytes that it counts for in the progress bar."""
    return gather([Step(work, size) for work, size in jobs], progress=progress)
