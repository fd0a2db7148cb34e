"""The commands that move, extract and apply one fine-tune."""

from typing import Any

import click

import weightsurgery as api
from weightsurgery.cli.options import PRINTING, options
from weightsurgery.cli.printing import run
from weightsurgery.options import DecomposeOptions, Options

_MOVE = "src tgt residual tuned scale"


@click.command()
@options(_MOVE, "align", Options, PRINTING)
def teleport(**given: Any) -> None:
    """Move a fine-tune, rotated into the target's subspaces (ABRA).

    \b
    ws teleport --src day.safetensors --tgt fog.safetensors --residual bus.safetensors
    """
    run(api.teleport, **given)


@click.command()
@options(_MOVE, Options, PRINTING)
def analogy(**given: Any) -> None:
    """Move a fine-tune by plain addition: target + (tuned - source).

    \b
    ws analogy --src base-v1 --tgt base-v2 --tuned chat-v1 -o chat-v2
    """
    run(api.analogy, **given)


@click.command()
@options(_MOVE)
@click.option("--space", type=click.Choice(["spectral", "weight"]), help="By default spectral for SVFT, else weight.")
@options(Options, PRINTING)
def paramdelta(**given: Any) -> None:
    """Move a fine-tune by reusing its coefficients as they are.

    \b
    ws paramdelta --src day.safetensors --tgt fog.safetensors --residual bus.safetensors
    """
    run(api.paramdelta, **given)


@click.command()
@options("base")
@click.option("--tuned", required=True, metavar="CKPT", help="The tuned model.")
@click.option("--kind", type=click.Choice(["dense", "svft", "lora"]), help="By default dense, which is exact.")
@click.option("--off-diag", default=2, show_default=True, help="The half-width of an svft band.")
@options(Options, PRINTING)
def extract(**given: Any) -> None:
    """Store what a fine-tune changed as a residual or adapter.

    \b
    ws extract --base base-v1 --tuned chat-v1 --kind lora --rank 32 -o chat.safetensors
    """
    run(api.extract, **given)


@click.command()
@options("base")
@click.option("--residual", required=True, metavar="R", help="A residual file, PEFT adapter or ABRA class expert.")
@options("scale", Options, PRINTING)
def apply(**given: Any) -> None:
    """Add a residual or adapter to the model that it was made for.

    \b
    ws apply --base day.safetensors --residual bus.safetensors
    """
    run(api.apply, **given)


@click.command()
@click.argument("checkpoint")
@options(DecomposeOptions, PRINTING)
def decompose(**given: Any) -> None:
    """Write each matrix's U, S and V.

    \b
    ws decompose day.safetensors --include '*.self_attn.*' --rank 64
    """
    run(api.decompose, **given)


COMMANDS = (teleport, analogy, paramdelta, extract, apply, decompose)
