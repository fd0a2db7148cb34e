"""The commands in the README, the docs and the help."""

import re
import shlex
from pathlib import Path

import click
import pytest

from tests.builders import nudged, save_folder, weights
from weightsurgery.cli import ws

ROOT = Path(__file__).parents[2]


def ws_lines(text):
    return [shlex.split(line, comments=True)[1:] for line in re.findall(r"^\s*(ws [a-z].*)$", text, re.MULTILINE)]


def test_the_readmes_commands_run(cli):
    for seed, name in enumerate(("day", "fog", "tuned")):
        save_folder(name, nudged(weights(), seed))
    for line in ws_lines((ROOT / "README.md").read_text()):
        cli("", *line)
    assert all(Path(name).exists() for name in ("report.html", "fog-bus", "merged"))


def leaves(group):
    for name in group.list_commands(click.Context(group)):
        command = group.commands[name]
        yield from leaves(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize(
    "text", [*(page.read_text() for page in ROOT.glob("docs/*.md")), *(c.help for c in leaves(ws))], ids=lambda _: ""
)
def test_every_example_in_the_docs_and_the_help_parses(text):
    lines = ws_lines(text)
    assert lines or text.startswith("# ")
    for words in lines:
        command = ws
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        command.make_context("ws", words)
