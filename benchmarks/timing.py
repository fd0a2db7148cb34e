"""Times whole processes side by side, with their peak memory, and compares what they wrote."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

Command = Sequence[str | Path]
WS = (Path(sys.executable).with_name("ws"),)
_LONG = 20
PEERS = Path(__file__).with_name("peers")

# A child starts with its parent's peak memory, so a bare interpreter launches and measures it.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - start} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def measure(command: Command) -> Cost:
    with tempfile.NamedTemporaryFile("r") as report:
        launch = [sys.executable, "-S", "-c", _LAUNCHER, report.name, *map(str, command)]
        done = subprocess.run(launch, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
        seconds, peak = map(float, report.read().split())
    return Cost(seconds, peak / (1 << 20 if sys.platform == "darwin" else 1 << 10))


def largest_difference(first: Path, second: Path) -> float:
    """Between two checkpoints, however each is sharded."""
    sides = []
    for path in (first, second):
        files = [safe_open(file, "pt") for file in ([path] if path.is_file() else path.glob("*.safetensors"))]
        sides.append({name: file for file in files for name in file.keys()})  # noqa: SIM118
    assert sides[0].keys() == sides[1].keys()
    pairs = ((sides[0][name].get_tensor(name), sides[1][name].get_tensor(name)) for name in sides[0])
    return max(float((one.double() - other).abs().max()) for one, other in pairs)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def kept(out: Path, name: str) -> Path:
    """Where `compare` leaves the last output of the command of this name."""
    return out.with_name(f"out of {name}")


def compare(title: str, commands: Mapping[str, Command], out: Path, *, runs: int) -> dict[str, Cost]:
    """Print each command's median cost after one warm-up, against the first command's. All write to `out`.

    A command that takes over 20 s runs once.
    """
    costs: dict[str, Cost] = {}
    print(f"\n| {title} | Seconds (range) | Peak MiB | Time against the first |\n|---|---|---|---|")
    for name, command in commands.items():
        samples: list[Cost] = []
        while len(samples) <= runs and not (samples and samples[0].seconds > _LONG):
            remove(out)
            samples.append(measure(command))
        remove(kept(out, name))
        if out.exists():
            out.rename(kept(out, name))
        os.sync()  # Or the next command would pay for writing this one's output to the disk.
        samples = samples[1:] or samples
        seconds = [sample.seconds for sample in samples]
        cost = costs[name] = Cost(statistics.median(seconds), max(sample.mebibytes for sample in samples))
        ratio = cost.seconds / next(iter(costs.values())).seconds
        spread = f"{min(seconds):.2f}–{max(seconds):.2f}"
        print(f"| {name} | {cost.seconds:.2f} ({spread}) | {cost.mebibytes:,.0f} | {ratio:.2f}× |", flush=True)
    return costs
