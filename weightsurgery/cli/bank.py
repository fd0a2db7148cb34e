"""`ws bank`."""

from typing import Any

import click

import weightsurgery as api
from weightsurgery.cli.merge import merge_options, method_option, with_parameters
from weightsurgery.cli.options import PRINTING, flag, options
from weightsurgery.cli.printing import run, say, say_json, shows_progress, table
from weightsurgery.options import BankAddOptions, Options

_FOLDER = click.argument("folder")


def _listing(entries: Any) -> str:
    return table(
        ["name", "kind", "tensors", "bytes"],
        [[each["name"], each["kind"], each["tensors"], f"{each['bytes']:,}"] for each in entries],
    )


@click.group()
def bank() -> None:
    """Keep many residuals of one source, and build models from them."""


@bank.command()
@_FOLDER
@options("base include exclude over quiet")
def init(quiet: bool, **given: Any) -> None:
    """Start a bank, with its own copy of the source's tensors.

    \b
    ws bank init classes --base day --include 'model.encoder.*'
    """
    source = api.Bank.init(**given).list()["source"]
    if not quiet:
        say(f"wrote {given['folder']}: {source['tensors']} tensors of {source['name']}")


@bank.command()
@_FOLDER
@click.argument("files", nargs=-1, required=True)
@click.option("--name", help="By default, the file's.")
@flag("--force", help="Replace a residual of the same name.")
@options(BankAddOptions, PRINTING)
def add(folder: str, files: tuple[str, ...], as_json: bool, quiet: bool, **given: Any) -> None:
    """Add residuals, adapters or tuned models.

    \b
    ws bank add classes bus.safetensors truck.safetensors
    """
    entries = api.Bank(folder).add(files, progress=shows_progress(quiet), **given)
    if as_json:
        say_json({"residuals": entries})
    elif not quiet:
        say(_listing(entries))


@bank.command("list")
@_FOLDER
@options("json")
def list_(folder: str, as_json: bool) -> None:
    """List the residuals.

    \b
    ws bank list classes
    """
    found = api.Bank(folder).list()
    if as_json:
        say_json(found)
    else:
        say(f"Residuals of {found['source']['name']}:\n{_listing(found['residuals'])}")


@bank.command()
@_FOLDER
@click.argument("name")
@options("json")
def show(folder: str, name: str, as_json: bool) -> None:
    """Show a residual: how it was made, and what it changes.

    \b
    ws bank show classes bus
    """
    found = api.Bank(folder).show(name)
    if as_json:
        say_json(found)
    else:
        made = f"made by {found['record'].get('operation')} with {found['record'].get('options')}"
        say("\n".join([_listing([found]), f"file: {found['file']}", made, *found["tensor_names"]]))


@bank.command()
@_FOLDER
@click.argument("names", nargs=-1, required=True)
def remove(folder: str, names: tuple[str, ...]) -> None:
    """Delete residuals.

    \b
    ws bank remove classes truck
    """
    api.Bank(folder).remove(*names)


@bank.command()
@_FOLDER
@options("json")
def verify(folder: str, as_json: bool) -> None:
    """Check every byte against the manifest.

    \b
    ws bank verify classes
    """
    count = api.Bank(folder).verify()
    if as_json:
        say_json({"ok": True, "files": count})
    else:
        say(f"{folder} is intact: {count} files checked")


@bank.command()
@_FOLDER
@click.argument("names", nargs=-1)
@flag("--all", "every", help="Take every residual.")
@flag("--each", help="Write one output per residual, into the folder -o.")
@options("tgt scale align")
@method_option("task_arithmetic")
@merge_options
@options(Options, PRINTING)
def build(folder: str, names: tuple[str, ...], every: bool, **given: Any) -> None:
    """Teleport residuals to a target, and combine them.

    \b
    ws bank build classes bus truck --tgt fog -o fog-traffic
    ws bank build classes --all --each --emit residual --tgt fog -o fog-classes
    """
    from weightsurgery.engine.ranks import joined_for

    if every == bool(names):
        raise click.UsageError("Either name the residuals, or pass --all.")
    with joined_for(given):  # Opening the bank may fail on one rank alone.
        run(api.Bank(folder).build, None if every else names, **with_parameters(given))
