"""`ws merge`."""

import re
from collections.abc import Callable
from typing import Any

import click

import weightsurgery as api
from weightsurgery.cli.options import PRINTING, Command, OptionWithChoices, options, pairs
from weightsurgery.cli.printing import run
from weightsurgery.errors import SurgeryError
from weightsurgery.options import Options

_DECIMAL_COMMA = re.compile(r"([+-]?\d+),(\d+)", re.ASCII)
# Two ramps that are documented as gradients, and a pair that is zero however it is read.
_PLAIN_GRADIENTS = ("0,1", "1,0", "0,0")


def _methods() -> list[str]:
    from weightsurgery.ops.merge.method import all_methods

    return list(all_methods())


def method_option(default: str | None = None) -> Callable[[Command], Command]:
    return click.option(
        "--method", cls=OptionWithChoices, choices=_methods, default=default, show_default=True, help="How to merge."
    )


def _gradient(option: str, text: str) -> list[str]:
    """The values of `0,1,0.5`. What could as well be one number with a decimal comma is refused."""
    pair = _DECIMAL_COMMA.fullmatch(text.strip())
    if pair and pair[0] not in _PLAIN_GRADIENTS:
        first, last = pair.groups()
        raise SurgeryError(
            f"{pair[0]} in {option} is ambiguous. Write {first}.{last} for that number, "
            f"or {int(first)}.0,{int(last)}.0 for a gradient over the blocks."
        )
    return text.split(",")


def _setting(option: str, text: str) -> list[dict[str, Any]]:
    """`mlp:0,1;0.5` is a gradient from 0 to 1 for names with `mlp` in them, and 0.5 for the rest."""
    parts = (part.rpartition(":") for part in text.split(";"))
    return [{"filter": name, "value": _gradient(option, values)} for name, _, values in parts]


def merge_options(command: Command) -> Command:
    for option in (
        click.option("--seed", default=0, show_default=True, help="For the random methods."),
        click.option(
            "--set",
            "parameters",
            multiple=True,
            metavar="NAME=VALUE",
            callback=pairs,
            help="Any other parameter, such as normalize=false.",
        ),
        click.option("--t", metavar="VALUE", help="For slerp: 0 is the first model and 1 the second."),
        click.option("--density", metavar="VALUE", help="The share of each update that a sparse method keeps."),
        click.option(
            "--weight",
            "weights",
            multiple=True,
            metavar="VALUE",
            help="Once for each input: 0.5, a gradient 0,1 over the blocks, or by name 'mlp:0.2;1'.",
        ),
    ):
        command = option(command)
    return command


def with_parameters(given: dict[str, Any]) -> dict[str, Any]:
    own = {name: given.pop(name) for name in ("t", "density")}
    parameters = {name: _setting(f"--{name}", text) for name, text in own.items() if text is not None}
    parameters |= {name: _setting(f"--set {name}", text) for name, text in given["parameters"].items()}
    return given | {"parameters": parameters, "weights": [_setting("--weight", text) for text in given["weights"]]}


@click.command()
@click.argument("inputs", nargs=-1)
@click.option("--config", metavar="RECIPE", help="A mergekit recipe, in place of the inputs and the next options.")
@method_option()
@click.option("--base", metavar="CKPT", help="The model that the inputs were tuned from.")
@merge_options
@options(Options, PRINTING)
def merge(**given: Any) -> None:
    """Merge checkpoints, residuals and adapters into one model.

    \b
    ws merge --method ties --density 0.3 --base base maths code -o both
    ws merge --config recipe.yml -o merged
    """
    run(api.merge, **with_parameters(given))
