"""`ws train`."""

from typing import Any

import click

from trainers.commands.options import CLASSES, DATA, MARGIN, OUT, PROMPTED, SCHEDULE, SIZE, setting, stacked
from trainers.commands.running import api, describe_training, run

_EXPERT = stacked(
    click.option(
        "--model",
        default="IDEA-Research/grounding-dino-tiny",
        show_default=True,
        metavar="CKPT",
        help="The model to start from.",
    ),
    DATA,
    OUT,
    setting("--full", bool, "Fine-tune every parameter."),
    setting("--shots", int, "Use only this many images per class."),
    setting("--fda", str, "Restyle the images after the unlabelled ones in this folder."),
    setting("--augment", bool, "Flip and rescale at random."),
    PROMPTED,
    SCHEDULE,
)


@click.group()
def train() -> None:
    """Train experts and detectors. A killed run resumes when its command is repeated."""


@train.command()
@_EXPERT
@setting("--labels", click.Choice(["object", "real"]), 'By default the three commonest classes, all as "object".')
@setting("--partial", bool, "Write only the trained tensors.")
def domain(**given: Any) -> None:
    """Train a domain expert.

    \b
    ws train domain --data fog/train.json -o fog
    """
    run(api("abra.experts").train_domain, describe_training, **given)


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
@setting("--off-diag", int, "The half-width of the band.")
def class_(**given: Any) -> None:
    """Train a class expert, as an SVFT residual.

    \b
    ws train class --model day --data day/train.json --class bus -o bus.safetensors
    """
    run(api("abra.experts").train_class, describe_training, **given)


@train.command()
@stacked(DATA, OUT, CLASSES)
@setting("--backbone", click.Choice(["resnet18", "resnet50", "vgg16"]), "By default resnet50.")
@setting("--weights", str, "The backbone's ImageNet weights, or `none`. By default timm's.")
@stacked(SIZE, setting("--rois", int, "Regions sampled per image."), SCHEDULE)
def source(**given: Any) -> None:
    """Train SAMO's base detector, a Faster R-CNN, on labelled images.

    \b
    ws train source --data day/train.json --backbone resnet18 -o base.safetensors
    """
    run(api("samo.source").train_source, describe_training, **given)


@train.command()
@click.option("--model", required=True, metavar="CKPT", help="The base detector.")
@stacked(click.option("--images", required=True, metavar="DIR", help="Unlabelled images of the target."), OUT)
@setting("--experts", int, "By default 2. With 1 this is a plain mean teacher.")
@setting("--split-at", click.Choice(["layer1", "layer2", "layer3"]), "The units' first stage. By default layer2.")
@stacked(setting("--ema", float, "The teacher's decay."), MARGIN, SCHEDULE)
def samo(**given: Any) -> None:
    """Adapt a base detector to unlabelled images, with expert units and a gate.

    \b
    ws train samo --model base.safetensors --images fog/images -o samo.safetensors
    """
    run(api("samo.adapt").train_samo, describe_training, **given)
