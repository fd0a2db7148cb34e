"""`ws inspect`."""

import textwrap
from typing import Any

import click

import weightsurgery as api
from weightsurgery.cli.options import PRINTING, options
from weightsurgery.cli.printing import say, say_json, shows_progress, table
from weightsurgery.options import Choosing, Running

_NAME_WIDTH = 40


@click.command()
@click.argument("source")
@click.argument("target", required=False)
@click.option("--residual", "residuals", multiple=True, metavar="R", help="A residual of SOURCE. Repeatable.")
@click.option("--top", default=32, show_default=True, help="How many leading singular vectors to compare.")
@click.option("--html", metavar="FILE", help="Also write a page with plots and every layer.")
@options("force", Choosing, "rename", Running, PRINTING)
def inspect(as_json: bool, quiet: bool, **given: Any) -> None:
    """Show a checkpoint's spectra or the contents of a residual or bank; or whether two models are related.

    \b
    ws inspect day.safetensors fog.safetensors --residual bus.safetensors --html report.html
    """
    from weightsurgery.diagnostics import tables

    report = api.inspect(progress=shows_progress(quiet), **given)
    if as_json:
        say_json(report.as_json())
    elif not quiet:
        overview = tables.overview(report)
        for each, most in ((tables.layers(report), 12 - 2 * len(overview)), *((each, 3) for each in overview)):
            if not each.rows:
                continue
            rows = [[cell.text for cell in row] for row in each.rows[:most]]
            rows = [
                [name if len(name) <= _NAME_WIDTH else "…" + name[1 - _NAME_WIDTH :], *rest] for name, *rest in rows
            ]
            say(
                each.title
                + (f" ({most} of {len(each.rows)}; --json and --html have all)" if len(each.rows) > most else "")
            )
            say(table(each.header, rows) + "\n")
        if (files := tables.side_files(report)).rows:
            say(f"{files.title}\n{table(files.header, [[cell.text for cell in row] for row in files.rows])}\n")
        say(textwrap.fill(report.summary, 110) + (f"\nNext: {report.next_command}" if report.next_command else ""))
