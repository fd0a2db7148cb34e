"""`ws data`."""

from typing import Any

import click

from trainers.commands.options import OUT, SPLIT, stacked
from trainers.commands.running import api, figures, run
from weightsurgery.cli import flag, say, say_json, shared_options


@click.group()
def data() -> None:
    """Look at a detection data set, or shift it to fog or night."""


@data.command()
@click.argument("data")
@stacked(SPLIT, shared_options("json"))
def stats(data: str, split: str | None, as_json: bool) -> None:
    """Check a data set, and count its images and boxes.

    \b
    ws data stats day/train.json
    """
    found = api("data.dataset").statistics(api("data.open").open_dataset(data, split))
    if as_json:
        say_json(found)
        return
    say(
        f"{found['images']} images ({found['images_without_boxes']} without boxes), {found['boxes']} boxes, "
        f"{found['ignored_boxes']} ignored"
    )
    say(
        figures(
            ["class", "boxes", "images", "median side"],
            [[name, *own.values()] for name, own in found["classes"].items()],
        )
    )
    say(f'"object" stands for: {", ".join(found["object_classes"])}')


@data.command()
@click.argument("data")
@stacked(flag("--fog", help="Add fog."), flag("--night", help="Take the light away."))
@click.option("--strength", default=0.7, show_default=True, help="From above 0 to 2.")
@stacked(
    click.option("--seed", default=0, type=click.IntRange(0), help="Decides the patches and the grain."),
    SPLIT,
    OUT,
    shared_options("quiet"),
)
def shift(fog: bool, night: bool, **given: Any) -> None:
    """Write a data set again, in fog or at night.

    \b
    ws data shift day/train.json --fog --strength 0.8 -o fog
    """
    if fog == night:
        raise click.UsageError("Choose one of --fog and --night.")
    run(api("data.shift").shift, lambda path: f"wrote {path}", kind="fog" if fog else "night", as_json=False, **given)
