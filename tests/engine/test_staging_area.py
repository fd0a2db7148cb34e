"""A swap of files inside a folder is finished or undone, wherever it is cut short."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.builders import snapshot
from weightsurgery import SurgeryError
from weightsurgery.engine.staging import Destination

OLD = {"a": "old a", "stale": "old", "sub/b": "old b", "mine/notes": "mine"}
NEW = {"a": "new a", "sub/b": "new b", "added/deep/c": "new c"}
REPLACE = f"""
import os, sys
from pathlib import Path
from weightsurgery.engine.staging import Destination
left, rename = int(sys.argv[1]), os.rename
def fatal(*paths):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
    rename(*paths)
os.rename = fatal
with Destination(Path("out"), is_folder=True, force=True, stale="stale").check().staged() as draft:
    for name, text in {NEW}.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_text(text)
"""


def fill(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def holds(files):
    found = {name.removeprefix("out/"): data.decode() for name, data in snapshot("out").items()}
    return found == files and Path("out/added").exists() == ("added/deep/c" in files)


def destination():
    return Destination(Path("out"), is_folder=True, force=True, stale="stale").check()


def killed_after(renames):
    run = subprocess.run([sys.executable, "-c", REPLACE, str(renames)], capture_output=True, text=True)
    assert run.returncode in (0, -signal.SIGKILL), run.stderr
    return run.returncode != 0


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()])
def test_an_error_at_any_rename_restores_the_folder(monkeypatch, failure):
    fill("out", OLD)
    rename = os.rename
    for failing in range(7):
        calls = itertools.count()

        def flaky(*paths, calls=calls, failing=failing):
            if next(calls) == failing:
                raise failure
            rename(*paths)

        monkeypatch.setattr(os, "rename", flaky)
        with pytest.raises(type(failure)), destination().staged() as draft:
            fill(draft, NEW)
        assert holds(OLD)


def test_the_next_run_undoes_a_swap_that_was_killed_at_any_rename():
    fill("out", OLD)
    renames = 0
    while killed_after(renames):
        destination()
        assert holds(OLD)
        renames += 1
    assert renames == 7 and holds(NEW | {"mine/notes": "mine"})


def test_undoing_spares_a_file_that_was_written_since():
    fill("out", OLD)
    assert killed_after(5)
    Path("out/a").write_text("edited by its owner")
    destination()
    assert holds(OLD | {"a": "edited by its owner"})


def test_nothing_is_written_through_a_linked_subfolder():
    fill("data", {"b": "mine"}), fill("out", {"a": "old a"})
    Path("out/sub").symlink_to("../data")
    with pytest.raises(SurgeryError, match="its own sub"), destination().staged() as draft:
        fill(draft, NEW)
    assert Path("data/b").read_text() == "mine" and Path("out/a").read_text() == "old a"


def test_a_folder_that_appears_during_the_run_is_filled():
    with destination().staged() as draft:
        fill(draft, NEW), fill("out", OLD)
    assert holds(NEW | {"mine/notes": "mine"})
