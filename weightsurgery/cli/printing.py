"""How commands print their results, notes and tables."""

import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from weightsurgery.ops.summary import Summary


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
    if summary.compression_error is not None:
        lines.append(f"  compression error: {summary.compression_error:.2%} of the update's norm")
    elif summary.rounding_error is not None:
        lines.append(f"  rounding error: {summary.rounding_error:.2%} of the update's norm")
    return "\n".join(lines)
