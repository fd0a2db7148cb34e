"""The options and the printing that commands share."""

import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from weightsurgery.methods.summary import Summary

Command = TypeVar("Command", bound=Callable[..., Any])


def pairs(_: click.Context, option: click.Parameter, rules: tuple[str, ...]) -> dict[str, str]:
    if any("=" not in rule for rule in rules):
        raise click.BadParameter(f"write it as {option.metavar}")
    return {old: new for old, _, new in (rule.partition("=") for rule in rules)}


def flag(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, is_flag=True, help=help)


def _globs(name: str, help: str) -> Callable[[Command], Command]:
    return click.option(name, multiple=True, metavar="GLOB", help=help)


def _started_by_torchrun() -> bool:
    """torchrun gives each rank a session of its own.

    A command that a rank's script runs only inherits the variables.
    """
    several = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return several and os.getsid(0) == os.getpid()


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
    "out": click.option("-o", "--out", metavar="PATH", help="The output. By default it is named after the inputs."),
    "force": flag("--force", help="Replace an existing output."),
    "dry_run": flag("--dry-run", help="Check everything and write nothing."),
    "emit": click.option(
        "--emit",
        type=click.Choice(["checkpoint", "residual", "peft"]),
        default="checkpoint",
        show_default=True,
        help="What to write.",
    ),
    "name": click.option("--name", help="The name of an emitted residual."),
    "dtype": click.option(
        "--dtype", type=click.Choice(["float64", "float32", "float16", "bfloat16"]), help="Of the output's floats."
    ),
    "rank": click.option("--rank", type=int, metavar="N", help="The rank to keep in each layer."),
    "energy": click.option("--energy", type=float, metavar="E", help="The share of each layer's squared norm to keep."),
    "lossy": flag("--lossy", help="Accept losing part of the update to compression or rounding."),
    "include": _globs("--include", "Only these tensors take part. Repeatable."),
    "exclude": _globs("--exclude", "These tensors do not take part. Repeatable."),
    "copy": _globs("--copy", "Take these tensors whole from the fine-tune. Repeatable."),
    "rename": click.option(
        "--rename", multiple=True, metavar="OLD=NEW", callback=pairs, help="Match names with OLD replaced by NEW."
    ),
    "over": click.option("--over", metavar="CKPT", help="Fill in partial checkpoints from this one."),
    "allow_unrelated": flag("--allow-unrelated", help="Go on although the models were trained separately."),
    "device": click.option(
        "--device",
        default="auto",
        show_default=True,
        help="For linear algebra: cpu, cuda (every GPU), cuda:N[,M...] or mps.",
    ),
    "workers": click.option("--workers", type=int, metavar="N", help="Threads. By default one per core, up to 16."),
    "distributed": click.option(
        "--distributed/--no-distributed",
        default=_started_by_torchrun,
        help="Share the work among a launcher's ranks. By default, when torchrun started this process.",
    ),
    "json": flag("--json", "as_json", help="Print the result as JSON."),
    "quiet": flag("-q", "--quiet", help="No summary, notes or progress bar."),
}
WRITING = "out force dry_run"
COMPRESSING = "rank energy lossy"
MATCHING = "include exclude copy rename over"
RUNNING = "device workers json quiet"
SURGERY = f"{WRITING} emit name dtype {COMPRESSING} {MATCHING} allow_unrelated distributed {RUNNING}"


def options(names: str) -> Callable[[Command], Command]:
    """Add the shared options with these space-separated names."""

    def decorate(command: Command) -> Command:
        for name in reversed(names.split()):
            command = _OPTIONS[name](command)
        return command

    return decorate


def printable(text: str) -> str:
    """Names come from users' files, and must not drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def say_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def table(header: list[str], rows: list[list[Any]]) -> str:
    """The first column is set left and the rest right. None is a dash."""
    cells = [
        header,
        *(["-" if cell is None else printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


def shows_progress(quiet: bool) -> bool:
    return not quiet and sys.stderr.isatty()


def run(
    operation: "Callable[..., Summary | Sequence[Summary]]", *arguments: Any, as_json: bool, quiet: bool, **given: Any
) -> None:
    """Make the API call that a command stands for, and print its summary."""
    result = operation(*arguments, progress=shows_progress(quiet), **given)
    if not given.get("distributed") or os.environ.get("RANK", "0") == "0":
        report(result, as_json=as_json, quiet=quiet)


def report(result: "Summary | Sequence[Summary]", *, as_json: bool, quiet: bool) -> None:
    summaries = result if isinstance(result, Sequence) else [result]
    tell(
        [note for summary in summaries for note in summary.notes],
        lambda: {"outputs": [each.as_json() for each in result]} if isinstance(result, Sequence) else result.as_json(),
        lambda: "\n".join(map(_describe, summaries)),
        as_json=as_json,
        quiet=quiet,
    )


def tell(
    notes: Sequence[str], document: Callable[[], object], text: Callable[[], str], *, as_json: bool, quiet: bool
) -> None:
    """Notes go to stderr, and the result to stdout."""
    for note in () if quiet else dict.fromkeys(notes):
        say(f"Note: {note}", err=True)
    if as_json:
        say_json(document())
    elif not quiet:
        say(text())


def _describe(summary: "Summary") -> str:
    choices = [
        f"{key} {summary.options[key]}" for key in ("align", "space", "kind", "method") if key in summary.options
    ]
    title = summary.operation + (" (" + ", ".join(choices) + ")" if choices else "")
    lines = [
        f"{title}: {'would write' if summary.dry_run else 'wrote'} {summary.out}",
        f"  tensors: {summary.changed} changed, {summary.copied} copied, {summary.added} added",
    ]
    if summary.distance_from_addition is not None and summary.operation != "analogy":
        lines.append(f"  distance from plain addition: {summary.distance_from_addition:.2%} of the update")
    if summary.kept is not None:
        lines.append(f"  kept: {summary.kept:.2%} of the update")
    if summary.lost_to_rounding is not None and summary.kept is None:
        lines.append(f"  lost to rounding: {summary.lost_to_rounding:.2%} of the update")
    return "\n".join(lines)
