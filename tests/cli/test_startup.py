"""`ws` starts, or says why not, in any project, terminal and system."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import weightsurgery as ws
from tests.builders import MOVE, trio


def run(line, **variables):
    command = [sys.executable, "-m", "weightsurgery", *line.split()]
    return subprocess.run(command, capture_output=True, encoding="latin-1", env=os.environ | variables)


@pytest.mark.parametrize(
    ("module", "variables"),
    [("trainers/__init__.py", {}), ("click.py", {}), ("trainers/__init__.py", {"PYTHONPATH": "."})],
)
def test_a_projects_own_modules_do_not_stand_in_for_ours(module, variables):
    Path(module).parent.mkdir(exist_ok=True)
    Path(module).write_text("raise RuntimeError('the project was imported')")
    done = run("train --help", **variables)
    assert done.returncode == 0 and "Usage: ws train" in done.stdout, done.stderr


def test_a_name_that_the_terminal_cannot_spell_is_escaped():
    trio()
    done = run(f"analogy {MOVE} -o 模型.safetensors", PYTHONIOENCODING="latin-1")
    assert done.returncode == 0 and r"\u6a21\u578b.safetensors" in done.stdout, done.stderr


def test_windows_is_told_about_wsl(cli, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert "WSL" in cli(f"analogy {MOVE}", fails=True)
    with pytest.raises(ws.SurgeryError, match="WSL"):
        ws.open_model("model")
