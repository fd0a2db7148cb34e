"""Makes the call that a command stands for, and prints its result."""

import importlib
import os
from collections.abc import Callable
from typing import Any

from trainers.failures import memory_explained
from weightsurgery import SurgeryError
from weightsurgery.cli import shows_progress, table, tell


def api(module: str) -> Any:
    """Import a module of the trainers, or say which extra it needs."""
    try:
        return importlib.import_module(f"trainers.{module}")
    except ModuleNotFoundError as error:
        raise SurgeryError(
            f"This command needs {error.name}. In weightsurgery's folder, run: pip install '.[train]'"
        ) from None


def run(
    function: Callable[..., Any], describe: Callable[[Any], str], *, as_json: bool, quiet: bool, **given: Any
) -> None:
    """Call `function` with the options given. The first process prints the result, as JSON or by `describe`."""
    with memory_explained(training="batch_size" in given):
        result = function(progress=shows_progress(quiet), **given)
    if os.environ.get("RANK", "0") != "0":
        return
    notes, document = getattr(result, "notes", ()), getattr(result, "as_json", lambda: result)
    tell(notes, document, lambda: describe(result), as_json=as_json, quiet=quiet)


def figures(header: list[str], rows: list[list[Any]]) -> str:
    """A table with its floats to one decimal."""
    return table(header, [[f"{cell:.1f}" if isinstance(cell, float) else cell for cell in row] for row in rows])


def describe_training(result: Any) -> str:
    run = result.run
    resumed = f", resumed from step {run.resumed_from}" if run.resumed_from else ""
    lines = [
        f"wrote {result.out}",
        f"{run.steps} steps{resumed}, final loss {run.loss:.3f}, {run.examples_per_second:.1f} examples a second",
    ]
    for key, value in result.details.items():
        lines.append(f"{key.replace('_', ' ')}: {', '.join(map(str, value)) if isinstance(value, list) else value}")
    return "\n  ".join(lines)
