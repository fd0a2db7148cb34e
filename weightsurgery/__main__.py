"""`python -m weightsurgery`, which is how torchrun starts `ws`."""

import sys
from pathlib import Path

# `-m` puts the working folder first on the path, where a project's own modules would stand in for those that we import.
if not sys.flags.safe_path and sys.path[0] == str(Path.cwd()):
    del sys.path[0]

from weightsurgery.cli import main

main()
