"""The trainers' commands, which join `ws` through an entry point. Until one runs, this imports only click."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import click

from weightsurgery.cli.shared import Command, flag, options, pairs, say, say_json, shows_progress, table
from weightsurgery.errors import SurgeryError


def _api(module: str) -> Any:
    try:
        return importlib.import_module(f"trainers.{module}")
    except ModuleNotFoundError as error:
        raise SurgeryError(
            f"This command needs {error.name}. In weightsurgery's folder, run: pip install '.[train]'"
        ) from None


def _all(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _setting(name: str, kind: Any, help: str) -> Callable[[Command], Command]:
    """An option that overrides --config only if it is given."""
    return (
        click.option(name, is_flag=True, default=None, help=help)
        if kind is bool
        else click.option(name, type=kind, help=help)
    )


_SPLIT = click.option("--split", help="Which split of a folder to use.")
_DATA = _all(
    click.option(
        "--data",
        required=True,
        metavar="PATH",
        help="COCO, YOLO, VOC or Cityscapes: the annotation file or its folder.",
    ),
    _SPLIT,
)
_OUT = _all(click.option("-o", "--out", required=True, metavar="PATH", help="The output."), options("force"))
_CLASSES = click.option("--class", "classes", multiple=True, metavar="NAME", help="A class. Repeatable.")
_SIZE = _setting("--image-size", int, "The short side that images are resized to.")
_RUNNING = _all(
    _setting("--device", str, "auto, cpu, cuda[:N] or mps."),
    _setting("--precision", click.Choice(["auto", "fastest", "fp32", "bf16"]), "By default bf16 on CUDA, else fp32."),
    options("json quiet"),
)
_PROMPTED = _all(
    click.option(
        "--prompt",
        "prompts",
        multiple=True,
        metavar="CLASS=TEXT",
        callback=pairs,
        help="What to ask the detector for a class.",
    ),
    _SIZE,
    _setting("--cache", str, "A folder that keeps backbone features for later commands."),
    options("over"),
)
_SCHEDULE = _all(
    click.option("--config", metavar="FILE", help="Settings in YAML. Flags override them."),
    _setting("--epochs", int, "Passes over the data."),
    _setting("--max-steps", int, "Stop after this many updates."),
    _setting("--batch-size", int, "Per process."),
    _setting("--accumulate", int, "Batches per update."),
    _setting("--lr", float, "The learning rate."),
    _setting("--seed", int, "Decides everything random."),
    _RUNNING,
)
_EXPERT = _all(
    click.option(
        "--model",
        default="IDEA-Research/grounding-dino-tiny",
        show_default=True,
        metavar="CKPT",
        help="The model to start from.",
    ),
    _DATA,
    _OUT,
    _setting("--full", bool, "Fine-tune every parameter."),
    _setting("--shots", int, "Use only this many images per class."),
    _setting("--fda", str, "Restyle the images after the unlabelled ones in this folder."),
    _setting("--augment", bool, "Flip and rescale at random."),
    _PROMPTED,
    _SCHEDULE,
)
_MARGIN = _setting("--gate-margin", float, "By how much a later SAMO expert must beat the earlier ones.")
_MODEL = _all(
    click.option("--model", required=True, metavar="CKPT", help="The detector."),
    options("residual"),
    _CLASSES,
    _setting("--expert", int, "Run only this SAMO expert."),
    _MARGIN,
)


def _run(
    function: Callable[..., Any], describe: Callable[[Any], str], *, as_json: bool, quiet: bool, **given: Any
) -> None:
    result = function(progress=shows_progress(quiet), **given)
    if os.environ.get("RANK", "0") != "0":
        return
    for note in () if quiet else getattr(result, "notes", ()):
        say(f"Note: {note}", err=True)
    if as_json:
        say_json(result.as_json() if hasattr(result, "as_json") else result)
    elif not quiet:
        say(describe(result))


def _table(header: list[str], rows: list[list[Any]]) -> str:
    return table(header, [[f"{cell:.1f}" if isinstance(cell, float) else cell for cell in row] for row in rows])


def _trained(result: Any) -> str:
    run = result.run
    resumed = f", resumed from step {run.resumed_from}" if run.resumed_from else ""
    lines = [
        f"wrote {result.out}",
        f"{run.steps} steps{resumed}, final loss {run.loss:.3f}, {run.examples_per_second:.1f} examples a second",
    ]
    for key, value in result.details.items():
        lines.append(f"{key.replace('_', ' ')}: {', '.join(map(str, value)) if isinstance(value, list) else value}")
    return "\n  ".join(lines)


@click.group()
def train() -> None:
    """Train experts and detectors. A killed run resumes when its command is repeated."""


@train.command()
@_EXPERT
@_setting("--labels", click.Choice(["object", "real"]), 'By default the three commonest classes, all as "object".')
@_setting("--partial", bool, "Write only the trained tensors.")
def domain(**given: Any) -> None:
    """Train a domain expert.

    \b
    ws train domain --data fog/train.json -o fog
    """
    _run(_api("abra.experts").train_domain, _trained, **given)


@train.command("class")
@click.option(
    "--class",
    "classes",
    multiple=True,
    required=True,
    metavar="NAME",
    help="The class. Repeat it for one merged expert.",
)
@_EXPERT
@_setting("--off-diag", int, "The half-width of the band.")
def class_(**given: Any) -> None:
    """Train a class expert, as an SVFT residual.

    \b
    ws train class --model day --data day/train.json --class bus -o bus.safetensors
    """
    _run(_api("abra.experts").train_class, _trained, **given)


@train.command()
@_all(_DATA, _OUT, _CLASSES)
@_setting("--backbone", click.Choice(["resnet18", "resnet50", "vgg16"]), "By default resnet50.")
@_setting("--weights", str, "The backbone's ImageNet weights, or `none`. By default timm's.")
@_all(_SIZE, _setting("--rois", int, "Regions sampled per image."), _SCHEDULE)
def source(**given: Any) -> None:
    """Train SAMO's base detector, a Faster R-CNN, on labelled images.

    \b
    ws train source --data day/train.json --backbone resnet18 -o base.safetensors
    """
    _run(_api("samo.source").train_source, _trained, **given)


@train.command()
@click.option("--model", required=True, metavar="CKPT", help="The base detector.")
@_all(click.option("--images", required=True, metavar="DIR", help="Unlabelled images of the target."), _OUT)
@_setting("--experts", int, "By default 2. With 1 this is a plain mean teacher.")
@_setting("--split-at", click.Choice(["layer1", "layer2", "layer3"]), "The units' first stage. By default layer2.")
@_all(_setting("--ema", float, "The teacher's decay."), _MARGIN, _SCHEDULE)
def samo(**given: Any) -> None:
    """Adapt a base detector to unlabelled images, with expert units and a gate.

    \b
    ws train samo --model base.safetensors --images fog/images -o samo.safetensors
    """
    _run(_api("samo.adapt").train_samo, _trained, **given)


@click.group()
def data() -> None:
    """Look at a detection data set, or shift it to fog or night."""


@data.command()
@click.argument("data")
@_all(_SPLIT, options("json"))
def stats(data: str, split: str | None, as_json: bool) -> None:
    """Check a data set, and count its images and boxes.

    \b
    ws data stats day/train.json
    """
    found = _api("data.dataset").statistics(_api("data.open").open_dataset(data, split))
    if as_json:
        say_json(found)
        return
    say(
        f"{found['images']} images ({found['images_without_boxes']} without boxes), {found['boxes']} boxes, "
        f"{found['ignored_boxes']} ignored"
    )
    say(
        _table(
            ["class", "boxes", "images", "median side"],
            [[name, *own.values()] for name, own in found["classes"].items()],
        )
    )
    say(f'"object" stands for: {", ".join(found["object_classes"])}')


@data.command()
@click.argument("data")
@_all(flag("--fog", help="Add fog."), flag("--night", help="Take the light away."))
@click.option("--strength", default=0.7, show_default=True, help="From above 0 to 2.")
@_all(
    click.option("--seed", default=0, type=click.IntRange(0), help="Decides the patches and the grain."),
    _SPLIT,
    _OUT,
    options("quiet"),
)
def shift(fog: bool, night: bool, **given: Any) -> None:
    """Write a data set again, in fog or at night.

    \b
    ws data shift day/train.json --fog --strength 0.8 -o fog
    """
    if fog == night:
        raise click.UsageError("Choose one of --fog and --night.")
    _run(_api("data.shift").shift, lambda path: f"wrote {path}", kind="fog" if fog else "night", as_json=False, **given)


def _scores(result: Any) -> str:
    rows = {**result.classes, "mean": result.as_json() | {"boxes": None}} if len(result.classes) > 1 else result.classes
    return _table(
        ["class", "boxes", "AP", "AP50", "AP (holding)", "AP50 (holding)"],
        [
            [name, own["boxes"], own["AP"], own["AP50"], *(own["holding"] or {1: None, 2: None}).values()]
            for name, own in rows.items()
        ],
    )


@click.command("eval")
@_all(
    _MODEL,
    _DATA,
    click.option("--predictions", metavar="FILE", help="Write the detections as COCO results."),
    options("force"),
)
@_all(_PROMPTED, _RUNNING)
def evaluate(**given: Any) -> None:
    """Score a detector: on all images, and on those holding each class.

    \b
    ws eval --model fog+bus --data fog/val.json --class bus
    """
    _run(_api("evaluation.evaluate").evaluate, _scores, **given)


@click.command()
@click.argument("images", nargs=-1, required=True)
@_all(_MODEL, click.option("--threshold", default=0.3, show_default=True, help="The lowest score to draw."))
@flag("--masks", help="Tint the regions that a SAMO gate gives to later experts.")
@click.option(
    "-o", "--out", default="detections", show_default=True, metavar="DIR", help="The folder for the pictures."
)
@_all(options("force"), _PROMPTED, _RUNNING)
def detect(**given: Any) -> None:
    """Draw a detector's boxes on images.

    \b
    ws detect --model fog+bus --class bus street.jpg
    """
    _run(
        _api("evaluation.detect").detect,
        lambda found: f"wrote {given['out']}: {sum(map(len, found.values()))} boxes on {len(found)} images",
        **given,
    )


def _swept(result: Any) -> str:
    best = result.candidates[0]
    choice = "stay on the source" if best["method"] == "source" else best["method"]
    table = _table(
        ["method", "scale", "AP", "AP50"],
        [[each["method"], f"{each['scale']:g}", each["AP"], each["AP50"]] for each in result.candidates],
    )
    return f"{table}\nbest: {choice} at scale {best['scale']:g}" + (f"\nwrote {result.out}" if result.out else "")


@click.command()
@_all(options("src tgt residual tuned"), _DATA, _CLASSES)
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
@_all(
    click.option("-o", "--out", metavar="PATH", help="Write the best model here."),
    options("force"),
    _PROMPTED,
    _RUNNING,
)
def sweep(**given: Any) -> None:
    """Choose method and scale on a validation set. Staying on the source is a candidate too.

    \b
    ws sweep --src day --tgt fog --residual bus.safetensors --data fog/val.json -o best
    """
    _run(_api("evaluation.sweep").sweep, _swept, **given)


def _unescaped(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(text.replace("\\n", "\n").replace("\\t", "\t") for text in texts if text)


@click.command()
@options("src tgt residual tuned")
@click.option("--samples", required=True, metavar="PATH", help="Unlabelled prompts or texts, or a folder of images.")
@_OUT
@_setting(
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
@_setting("--max-new-tokens", int, "The longest completion. By default 64.")
@_setting("--rank", int, "Of the trained residual. By default 16.")
@_all(_CLASSES, _setting("--threshold", float, "The lowest score of a box that the student learns."), _SIZE, _SCHEDULE)
def refine(**given: Any) -> None:
    """Move a fine-tune to any base, related or not, with a few unlabelled samples.

    \b
    ws refine --src base-v1 --tgt base-v2 --residual adapter --samples prompts.jsonl --emit peft -o adapter-v2
    """
    _run(_api("refine.run").refine, _trained, **given)


COMMANDS = (train, data, evaluate, detect, sweep, refine)
