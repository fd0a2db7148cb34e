"""The `ws` command. Only this package prints or exits, and it imports nothing heavier than click until it runs.

A package that adds commands takes the options and the printing that they share from here.
"""

import atexit
import gc
import importlib
import io
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from weightsurgery.cli import bank, experts, inspection, merge, surgery
from weightsurgery.cli.options import Command, flag, pairs
from weightsurgery.cli.options import options as shared_options
from weightsurgery.cli.printing import printable, say, say_json, shows_progress, table, tell
from weightsurgery.errors import SurgeryError, require_posix
from weightsurgery.version import __version__

__all__ = [
    "Command",
    "flag",
    "main",
    "pairs",
    "say",
    "say_json",
    "shared_options",
    "shows_progress",
    "table",
    "tell",
    "ws",
]


def _import_installed(package: str) -> None:
    """Import a package, preferring the one installed beside ours to a project's own of that name on PYTHONPATH."""
    home = str(Path(__file__).parents[2])
    sys.path.insert(0, home)
    try:
        importlib.import_module(package)
    finally:
        sys.path.remove(home)


class _Commands(click.Group):
    """Other packages add commands through an entry point, which is looked up only when it is needed."""

    def _add_plugins(self) -> None:
        from importlib.metadata import entry_points

        for entry in entry_points(group="weightsurgery.commands"):
            _import_installed(entry.module.partition(".")[0])
            for command in entry.load():
                self.add_command(command)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._add_plugins()
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            self._add_plugins()
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            require_posix()
            return super().invoke(ctx)
        except SurgeryError as error:
            raise click.ClickException(printable(str(error))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            subject = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(
                printable(f"{subject}{error.strerror or error}. No output was written.")
            ) from None
        except MemoryError:
            raise click.ClickException("Out of memory. Use --workers 1, or --exclude the largest layers.") from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="weightsurgery")
def ws() -> None:
    """Move a fine-tune from one model to another, without retraining.

    A checkpoint is a safetensors or torch file, a model folder or a Hugging Face Hub id.
    """


for command in (*surgery.COMMANDS, inspection.inspect, bank.bank, merge.merge, experts.experts):
    ws.add_command(command)


def main() -> None:
    # A name that the terminal's encoding cannot spell is shown escaped, as it already is on stderr.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A scheduler's SIGTERM should clear the staging area, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # OpenBLAS's idle threads otherwise spin for a while after start-up, on the cores that the workers need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # A plan is many small objects that all stay alive, and the default threshold has them searched over and over.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    ws(prog_name="ws")
