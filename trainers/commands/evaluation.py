"""`ws eval`, `ws detect` and `ws sweep`."""

from typing import Any

import click

from trainers.commands.options import CLASSES, DATA, MARGIN, PROMPTED, RUNNING, setting, stacked
from trainers.commands.running import api, figures, run
from weightsurgery.cli import flag, shared_options

_MODEL = stacked(
    click.option("--model", required=True, metavar="CKPT", help="The detector."),
    shared_options("residual"),
    CLASSES,
    setting("--expert", int, "Run only this SAMO expert."),
    MARGIN,
)


def _describe_scores(result: Any) -> str:
    scores = dict(result.classes)
    if len(scores) > 1:
        scores["mean"] = result.as_json() | {"boxes": None}
    rows = []
    for name, own in scores.items():
        holding = own["holding"] or {}
        rows.append([name, own["boxes"], own["AP"], own["AP50"], holding.get("AP"), holding.get("AP50")])
    return figures(["class", "boxes", "AP", "AP50", "AP (holding)", "AP50 (holding)"], rows)


@click.command("eval")
@stacked(
    _MODEL,
    DATA,
    click.option("--predictions", metavar="FILE", help="Write the detections as COCO results."),
    shared_options("force"),
)
@stacked(PROMPTED, RUNNING)
def evaluate(**given: Any) -> None:
    """Score a detector: on all images, and on those holding each class.

    \b
    ws eval --model fog+bus --data fog/val.json --class bus
    """
    run(api("evaluation.evaluate").evaluate, _describe_scores, **given)


@click.command()
@click.argument("images", nargs=-1, required=True)
@stacked(_MODEL, click.option("--threshold", default=0.3, show_default=True, help="The lowest score to draw."))
@flag("--masks", help="Tint the regions that a SAMO gate gives to later experts.")
@click.option(
    "-o", "--out", default="detections", show_default=True, metavar="DIR", help="The folder for the pictures."
)
@stacked(shared_options("force"), PROMPTED, RUNNING)
def detect(**given: Any) -> None:
    """Draw a detector's boxes on images.

    \b
    ws detect --model fog+bus --class bus street.jpg
    """
    run(
        api("evaluation.detect").detect,
        lambda found: f"wrote {given['out']}: {sum(map(len, found.values()))} boxes on {len(found)} images",
        **given,
    )


def _describe_sweep(result: Any) -> str:
    best = result.candidates[0]
    choice = "stay on the source" if best["method"] == "source" else best["method"]
    table = figures(
        ["method", "scale", "AP", "AP50"],
        [[each["method"], f"{each['scale']:g}", each["AP"], each["AP50"]] for each in result.candidates],
    )
    return f"{table}\nbest: {choice} at scale {best['scale']:g}" + (f"\nwrote {result.out}" if result.out else "")


@click.command()
@stacked(shared_options("src tgt residual tuned"), DATA, CLASSES)
@click.option(
    "--method",
    "methods",
    multiple=True,
    type=click.Choice(["analogy", "teleport", "project", "paramdelta"]),
    help="Repeatable. By default all.",
)
@click.option("--scale", "scales", multiple=True, type=float, help="Repeatable. By default 0.5, 0.75, 1 and 1.25.")
@click.option(
    "--metric", default="AP50", type=click.Choice(["AP", "AP50"]), show_default=True, help="What to choose by."
)
@stacked(
    click.option("-o", "--out", metavar="PATH", help="Write the best model here."),
    shared_options("force"),
    PROMPTED,
    RUNNING,
)
def sweep(**given: Any) -> None:
    """Choose method and scale on a validation set. Staying on the source is a candidate too.

    \b
    ws sweep --src day --tgt fog --residual bus.safetensors --data fog/val.json -o best
    """
    run(api("evaluation.sweep").sweep, _describe_sweep, **given)
