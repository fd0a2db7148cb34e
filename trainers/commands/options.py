"""The options that the trainers' commands share."""

from collections.abc import Callable
from typing import Any

import click

from weightsurgery.cli import Command, pairs, shared_options


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several click options as one decorator, in this order."""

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
