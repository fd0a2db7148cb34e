"""`ws refine`."""

from typing import Any

import click

from trainers.commands.options import CLASSES, OUT, SCHEDULE, SIZE, setting, stacked
from trainers.commands.running import api, describe_training, run
from weightsurgery.cli import shared_options


def _unescaped(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(text.replace("\\n", "\n").replace("\\t", "\t") for text in texts if text)


@click.command()
@shared_options("src tgt residual tuned")
@click.option("--samples", required=True, metavar="PATH", help="Unlabelled prompts or texts, or a folder of images.")
@OUT
@setting(
    "--emit",
    click.Choice(["checkpoint", "residual", "peft"]),
    "By default a residual if -o ends in .safetensors, else a checkpoint.",
)
@click.option(
    "--stop",
    multiple=True,
    metavar="TEXT",
    callback=_unescaped,
    help="Ends a completion; \\n is a new line. Repeatable.",
)
@setting("--max-new-tokens", int, "The longest completion. By default 64.")
@setting("--rank", int, "Of the trained residual. By default 16.")
@stacked(CLASSES, setting("--threshold", float, "The lowest score of a box that the student learns."), SIZE, SCHEDULE)
def refine(**given: Any) -> None:
    """Move a fine-tune to any base, related or not, with a few unlabelled samples.

    \b
    ws refine --src base-v1 --tgt base-v2 --residual adapter --samples prompts.jsonl --emit peft -o adapter-v2
    """
    run(api("refine.run").refine, describe_training, **given)
