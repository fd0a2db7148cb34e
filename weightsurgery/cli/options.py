"""Turns the options that `weightsurgery.options` declares into click's, beside those that name a command's inputs."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from weightsurgery.options import DTYPES, Flag, Options, flags_of

Command = TypeVar("Command", bound=Callable[..., Any])


def pairs(_: click.Context, option: click.Parameter, rules: tuple[str, ...]) -> dict[str, str]:
    if any("=" not in rule for rule in rules):
        raise click.BadParameter(f"write it as {option.metavar}")
    return {old: new for old, _, new in (rule.partition("=") for rule in rules)}


def flag(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, is_flag=True, help=help)


def _started_by_torchrun() -> bool:
    """torchrun gives each rank a session of its own.

    A command that a rank's script runs only inherits the variables.
    """
    several = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return several and os.getsid(0) == os.getpid()


class OptionWithChoices(click.Option):
    """Its help and completions list values that are found only when asked for. The API checks the value."""

    def __init__(self, *arguments: Any, choices: Callable[[], Sequence[str]], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._choices, self._help = choices, self.help

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        self.help = f"{self._help} One of: {', '.join(self._choices())}."
        return super().get_help_record(ctx)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(choice) for choice in self._choices() if choice.startswith(incomplete)]


def _formats() -> list[str]:
    from weightsurgery.formats.registry import sinks

    return list(sinks())


_BEYOND_THE_DECLARATION: dict[str, dict[str, Any]] = {
    "emit": {"cls": OptionWithChoices, "choices": _formats},
    "dtype": {"type": click.Choice(DTYPES), "metavar": None},
    "device": {"default": "auto"},
    "distributed": {"default": _started_by_torchrun},
}
_SPELLINGS = {"out": ("-o", "--out"), "distributed": ("--distributed/--no-distributed",)}


def _declared(name: str, declared: Flag) -> Callable[[Command], Command]:
    settings: dict[str, Any] = {"is_flag": True}
    if declared.parse in (tuple, dict):
        settings = {
            "metavar": declared.metavar,
            "multiple": True,
            "callback": pairs if declared.parse is dict else None,
        }
    elif declared.metavar:
        settings = {"metavar": declared.metavar, "type": declared.parse}
    spellings = _SPELLINGS.get(name, ("--" + name.replace("_", "-"),))
    return click.option(*spellings, help=declared.help, **settings | _BEYOND_THE_DECLARATION.get(name, {}))


_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "src": click.option("--src", "source", required=True, metavar="CKPT", help="The model that was fine-tuned."),
    "tgt": click.option("--tgt", "target", required=True, metavar="CKPT", help="The model to move the fine-tune to."),
    "base": click.option("--base", required=True, metavar="CKPT", help="The model that was fine-tuned."),
    "residual": click.option("--residual", metavar="R", help="A residual file, PEFT adapter or ABRA class expert."),
    "tuned": click.option("--tuned", metavar="CKPT", help="The tuned model, in place of --residual."),
    "scale": click.option("--scale", default=1.0, show_default=True, help="Multiplies the update."),
    "align": click.option(
        "--align",
        type=click.Choice(["procrustes", "project"]),
        default="procrustes",
        show_default=True,
        help="Rotate the update (Algorithm 1) or project it (eq. 9).",
    ),
    "json": flag("--json", "as_json", help="Print the result as JSON."),
    "quiet": flag("-q", "--quiet", help="No summary, notes or progress bar."),
    **{name: _declared(name, declared) for name, declared in flags_of(Options).items()},
}
PRINTING = "json quiet"


def options(*groups: str | type) -> Callable[[Command], Command]:
    """Add options: by their space-separated names, or all those of a class of `weightsurgery.options`."""
    names = [name for group in groups for name in (group.split() if isinstance(group, str) else flags_of(group))]

    def decorate(command: Command) -> Command:
        for name in reversed(names):
            command = _OPTIONS[name](command)
        return command

    return decorate
