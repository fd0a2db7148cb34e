"""Commands import only the libraries that they need."""

import subprocess
import sys

from tests.builders import MOVE, trio


def test_help_imports_no_numerics_and_a_teleport_no_torch():
    trio()
    for line, unwanted in (("--help", "numpy"), (f"teleport {MOVE}", "torch")):
        command = [sys.executable, "-X", "importtime", "-m", "weightsurgery", *line.split()]
        imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
        assert "click" in imported and unwanted not in imported
