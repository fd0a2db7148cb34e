"""`ws experts`."""

from typing import Any

import click

import weightsurgery as api
from weightsurgery.cli.merge import merge_options, method_option, with_parameters
from weightsurgery.cli.options import PRINTING, options
from weightsurgery.cli.printing import report, run, say, say_json, table
from weightsurgery.options import Running, Writing

_CHECKPOINT = click.argument("checkpoint")
_WRITING = options("out force json quiet")


@click.group()
def experts() -> None:
    """List, split, join and merge the expert units of a SAMO detector."""


@experts.command("list")
@_CHECKPOINT
@options("json")
def list_(checkpoint: str, as_json: bool) -> None:
    """Show the parts' sizes, the experts' intervals and the drift between units.

    \b
    ws experts list samo.safetensors
    """
    found = api.list_experts(checkpoint)
    if as_json:
        say_json(found)
        return
    parts = {"shared": found["shared"], "gate": found["gate"]} | {
        f"expert {each['index']}": each for each in found["experts"]
    }
    say(f"{found['backbone']} for {', '.join(found['classes'])}. Each unit is {' + '.join(found['stages'])}.")
    rows = [
        [name, f"{part['values']:,}", "[{}, {})".format(*part["interval"]) if "interval" in part else None]
        for name, part in parts.items()
    ]
    say(table(["part", "values", "confidence"], rows))
    for each in found["drift"]:
        say(f"drift from expert {each['first']} to {each['second']}: {each['drift']:.2%}")


@experts.command()
@_CHECKPOINT
@click.option("-n", "--experts", default=2, show_default=True, help="How many units.")
@click.option(
    "--split",
    default="layer2",
    show_default=True,
    type=click.Choice(["layer1", "layer2", "layer3"]),
    help="The units' first stage.",
)
@_WRITING
def expand(as_json: bool, quiet: bool, **given: Any) -> None:
    """Give a plain detector identical expert units and an untrained gate.

    \b
    ws experts expand base.safetensors --experts 3 -o three.safetensors
    """
    report(api.expand_experts(**given), as_json=as_json, quiet=quiet)


@experts.command()
@_CHECKPOINT
@_WRITING
def split(as_json: bool, quiet: bool, **given: Any) -> None:
    """Write one plain detector per expert, and the gate.

    \b
    ws experts split samo.safetensors -o parts
    """
    report(api.split_experts(**given), as_json=as_json, quiet=quiet)


@experts.command()
@click.argument("folder")
@_WRITING
def join(as_json: bool, quiet: bool, **given: Any) -> None:
    """Put split experts and their gate back together.

    \b
    ws experts join parts -o samo.safetensors
    """
    report(api.join_experts(**given), as_json=as_json, quiet=quiet)


@experts.command()
@_CHECKPOINT
@method_option("linear")
@click.option("--base", metavar="CKPT", help="The detector that SAMO started from. By default expert 0 stands in.")
@merge_options
@options(Writing, "dtype", Running, PRINTING)
def merge(**given: Any) -> None:
    """Merge the units into one plain detector.

    \b
    ws experts merge samo.safetensors --weight 0.3 --weight 0.7 -o merged.safetensors
    """
    run(api.merge_experts, **with_parameters(given))
