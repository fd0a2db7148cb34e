"""The options and the reporting that the trainers' commands share."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import click

from weightsurgery import SurgeryError
from weightsurgery.cli import Command, pairs, shared_options, shows_progress, table, tell


def api(module: str) -> Any:
    try:
        return importlib.import_module(f"trainers.{module}")
    except ModuleNotFoundError as error:
        raise SurgeryError(
            f"This command needs {error.name}. In weightsurgery's folder, run: pip install '.[train]'"
        ) from None


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def setting(name: str, kind: Any, help: str) -> Callable[[Command], Command]:
    """An option that overrides --config only if it is given."""
    return (
        click.option(name, is_flag=True, default=None, help=help)
        if kind is bool
        else click.option(name, type=kind, help=help)
    )


SPLIT = click.option("--split", help="Which split of a folder to use.")
DATA = stacked(
    click.option(
        "--data",
        required=True,
        metavar="PATH",
        help="COCO, YOLO, VOC or Cityscapes: the annotation file or its folder.",
    ),
    SPLIT,
)
OUT = stacked(click.option("-o", "--out", required=True, metavar="PATH", help="The output."), shared_options("force"))
CLASSES = click.option("--class", "classes", multiple=True, metavar="NAME", help="A class. Repeatable.")
SIZE = setting("--image-size", int, "The short side that images are resized to.")
RUNNING = stacked(
    setting("--device", str, "auto, cpu, cuda[:N] or mps."),
    setting(
        "--precision",
        click.Choice(["auto", "fastest", "fp32", "bf16"]),
        "auto: bf16 on CUDA. fastest, refine's default: also on a CPU that has it.",
    ),
    shared_options("json quiet"),
)
PROMPTED = stacked(
    click.option(
        "--prompt",
        "prompts",
        multiple=True,
        metavar="CLASS=TEXT",
        callback=pairs,
        help="What to ask the detector for a class.",
    ),
    SIZE,
    setting("--cache", str, "A folder that keeps backbone features for later commands."),
    shared_options("over"),
)
SCHEDULE = stacked(
    click.option("--config", metavar="FILE", help="Settings in YAML. Flags override them."),
    setting("--epochs", int, "Passes over the data."),
    setting("--max-steps", int, "Stop after this many updates."),
    setting("--batch-size", int, "Per process."),
    setting("--accumulate", int, "Batches per update."),
    setting("--lr", float, "The learning rate."),
    setting("--seed", int, "Decides everything random."),
    RUNNING,
)
MARGIN = setting("--gate-margin", float, "By how much a later SAMO expert must beat the earlier ones.")


def run(
    function: Callable[..., Any], describe: Callable[[Any], str], *, as_json: bool, quiet: bool, **given: Any
) -> None:
    result = function(progress=shows_progress(quiet), **given)
    if os.environ.get("RANK", "0") != "0":
        return
    notes, document = getattr(result, "notes", ()), getattr(result, "as_json", lambda: result)
    tell(notes, document, lambda: describe(result), as_json=as_json, quiet=quiet)


def figures(header: list[str], rows: list[list[Any]]) -> str:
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
