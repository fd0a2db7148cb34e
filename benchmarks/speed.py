"""Speed and memory of `ws` against its peers: python -m benchmarks.speed WORK --peers ENVIRONMENT [CASE ...]"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from benchmarks import inputs, mergekit
from benchmarks.timing import PEERS, WS, Command, compare, measure, remove


@dataclass(frozen=True)
class Setup:
    work: Path
    peers: Path
    runs: int

    def script(self, name: str, *arguments: str | Path) -> Command:
        return [self.peers / "bin" / "python", PEERS / f"{name}.py", *arguments]


def largest_difference(first: Path, second: Path) -> float:
    """Between two checkpoints, however each is sharded."""
    sides = []
    for path in (first, second):
        files = [safe_open(file, "pt") for file in ([path] if path.is_file() else path.glob("*.safetensors"))]
        sides.append({name: file for file in files for name in file.keys()})  # noqa: SIM118
    assert sides[0].keys() == sides[1].keys()
    pairs = ((sides[0][name].get_tensor(name), sides[1][name].get_tensor(name)) for name in sides[0])
    return max(float((one.double() - other).abs().max()) for one, other in pairs)


def report_agreement(ours: Command, theirs: Command, out: Path, peer: str) -> None:
    """A peer is only a peer if it does the same work."""
    kept = out.with_name(f"kept-{out.name}")
    remove(kept)
    measure(ours)
    out.rename(kept)
    measure(theirs)
    print(f"Largest difference from {peer}: {largest_difference(kept, out):.1e}")
    remove(kept)
    remove(out)


def analogy(setup: Setup) -> None:
    source, target, tuned = inputs.llamas(setup.work, ["source", "target", "tuned"])
    out = setup.work / "out"
    models = {target: {"weight": 1}, tuned: {"weight": 1}}
    config = mergekit.recipe(setup.work / "analogy.yml", "task_arithmetic", source, models)
    ours: Command = [*WS, "analogy", "--src", source, "--tgt", target, "--tuned", tuned, "-o", out]
    script = setup.script("load_add_save", source, target, tuned, out)
    commands = {
        "ws analogy": ours,
        "mergekit": mergekit.command(setup.peers, config, out),
        "torch load-add-save script": script,
        "cp": ["cp", "-r", str(target), str(out)],
    }
    compare("Analogy, 1.9 GB bf16 Llama", commands, out, runs=setup.runs)
    report_agreement(ours, script, out, "the script")


def teleport(setup: Setup) -> None:
    source, target, (residual, *_) = inputs.grounding_dino(setup.work)
    out = setup.work / "out.safetensors"
    ours: Command = [*WS, "teleport", "--src", source, "--tgt", target, "--residual", residual, "-o", out]
    projected, script = [*ours, "--align", "project"], setup.script("equation_9", source, target, residual, out)
    commands = {"ws teleport": ours, "ws teleport --align project": projected, "eq. 9 script": script}
    compare("Teleport, 84 layers of 690 MB", {**commands, "cp": ["cp", target, out]}, out, runs=setup.runs)
    report_agreement(projected, script, out, "the script")
    print(f"The residual takes {residual.stat().st_size / 1e6:.3f} MB")


CASES: dict[str, Callable[[Setup], None]] = {"analogy": analogy, "teleport": teleport}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for about 15 GB of inputs, which are built once")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--peers", type=Path, required=True, help="a virtual environment with mergekit and torch")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_intermixed_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for case in given.cases:
        CASES[case](Setup(given.work.resolve(), given.peers.resolve(), given.runs))


if __name__ == "__main__":
    main()
