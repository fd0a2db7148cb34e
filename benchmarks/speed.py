"""Speed and memory of `ws` against its peers: python -m benchmarks.speed WORK --peers ENVIRONMENT [CASE ...]"""

import argparse
import json
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import weightsurgery as ws
from benchmarks import inputs, mergekit
from benchmarks.timing import PEERS, WS, Command, compare, kept, largest_difference, measure, remove
from weightsurgery.formats.hub import download
from weightsurgery.nn import LiveBank


@dataclass(frozen=True)
class Setup:
    work: Path
    peers: Path
    runs: int

    def script(self, name: str, *arguments: str | Path) -> Command:
        return [self.peers / "bin" / "python", PEERS / f"{name}.py", *arguments]


def report_agreement(out: Path, ours: str, theirs: str) -> None:
    """A peer is only a peer if it does the same work."""
    print(
        f"Largest difference between {ours} and {theirs}: {largest_difference(kept(out, ours), kept(out, theirs)):.1e}"
    )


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
    report_agreement(out, "ws analogy", "torch load-add-save script")


def _teleports(setup: Setup, title: str, source: Path, target: Path, residual: Path) -> None:
    out = setup.work / "out.safetensors"
    ours: Command = [*WS, "teleport", "--src", source, "--tgt", target, "--residual", residual, "-o", out]
    projected, script = [*ours, "--align", "project"], setup.script("equation_9", source, target, out, residual)
    commands = {"ws teleport": ours, "ws teleport --align project": projected, "eq. 9 script": script}
    compare(title, {**commands, "cp": ["cp", target, out]}, out, runs=setup.runs)
    report_agreement(out, "ws teleport --align project", "eq. 9 script")
    print(f"The residual takes {residual.stat().st_size / 1e6:.3f} MB")


def teleport(setup: Setup) -> None:
    source, target, (residual, *_) = inputs.grounding_dino(setup.work)
    _teleports(setup, "Teleport, 84 layers of 690 MB", source, target, residual)


def large(setup: Setup) -> None:
    source, target, tuned = inputs.family(setup.work / "7B-block", inputs.decoder(1, 4096, 14336), "float32")
    residual = source.with_name("bands.safetensors")
    if not residual.exists():
        ws.extract(base=source, tuned=tuned, kind="svft", lossy=True, include="*_proj.*", out=residual)
    _teleports(setup, "Teleport, the seven matrices of a 7B block", source, target, residual)


def extract(setup: Setup) -> None:
    source, tuned = inputs.llamas(setup.work, ["source", "tuned"])
    out = setup.work / "out"
    ours: Command = [*WS, "extract", "--base", source, "--tuned", tuned, "--rank", "32", "--emit", "peft", "-o", out]
    commands = {"ws extract": ours, "mergekit": mergekit.extraction(setup.peers, source, tuned, 32, out)}
    compare("Rank-32 LoRA extraction, 1.9 GB bf16 Llama", commands, out, runs=setup.runs)
    old, new = (
        {k: v for file in path.glob("*.safetensors") for k, v in load_file(file).items()} for path in (source, tuned)
    )
    adapters = [load_file(kept(out, name) / "adapter_model.safetensors") for name in commands]
    shares = []
    for key in (key for key in adapters[1] if key.endswith("lora_A.weight")):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        change = new[name].float() - old[name]
        products = [each[key.replace("_A", "_B")].float() @ each[key].float() for each in adapters]
        own, exact = (float((product * (2 * change - product)).sum(dtype=torch.float64)) for product in products)
        shares.append(own / exact)
    print(f"Of the energy that mergekit's exact SVD keeps, the worst of {len(shares)} layers keeps {min(shares):.2%}")


def scaling(setup: Setup) -> None:
    out = setup.work / "out"
    sizes = {
        f"{count} blocks": inputs.family(setup.work / f"{count}-blocks", inputs.decoder(count, 1024, 3584), "bfloat16")
        for count in (10, 100)
    }
    lines = {
        "Analogy": "analogy --src {0} --tgt {1} --tuned {2}",
        "Teleport": "teleport --src {0} --tgt {1} --tuned {2}",
        "Extraction": "extract --base {0} --tuned {2} --rank 32",
        "TIES": "merge --method ties --density 0.5 --base {0} {1} {2}",
    }
    for title, line in lines.items():
        commands: dict[str, Command] = {
            size: [*WS, *(word.format(*paths) for word in line.split()), "-o", out] for size, paths in sizes.items()
        }
        compare(f"{title}, 0.27 GB and 2.7 GB", commands, out, runs=setup.runs)


def ties(setup: Setup) -> None:
    source, *tuned = inputs.llamas(setup.work, ["source", "target", "tuned"])
    out, models = setup.work / "out", {path: {"weight": 1, "density": 0.5} for path in tuned}
    config = mergekit.recipe(setup.work / "ties.yml", "ties", source, models)
    commands: dict[str, Command] = {"ws merge": [*WS, "merge", "--config", config, "-o", out]}
    commands["mergekit"] = mergekit.command(setup.peers, config, out)
    compare("TIES of two, 1.9 GB bf16 Llama", commands, out, runs=setup.runs)


def bank(setup: Setup) -> None:
    source, target, residuals = inputs.grounding_dino(setup.work, 20)
    folder, out = setup.work / "bank", setup.work / "out"
    remove(folder)
    measure([*WS, "bank", "init", folder, "--base", source.parent, "--include", "model.encoder.*"])
    before = sum(path.stat().st_size for path in folder.rglob("*"))
    measure([*WS, "bank", "add", folder, *residuals])
    print(
        "\nEach residual grows the bank by "
        f"{(sum(path.stat().st_size for path in folder.rglob('*')) - before) / 20e6:.3f} MB"
    )
    ours: Command = [*WS, "bank", "build", folder, "--all", "--each", "--emit", "residual", "--tgt", target, "-o", out]
    compare(
        "20 residuals to one target",
        {"ws bank build": ours, "eq. 9 script": setup.script("equation_9", source, target, out, *residuals)},
        out,
        runs=setup.runs,
    )


def live(setup: Setup) -> None:
    """In one process. Reloading reads a model that was built beforehand, from the page cache."""
    source, target, residuals = inputs.grounding_dino(setup.work, 20)
    folder, out, kind = setup.work / "live-bank", setup.work / "out", transformers.GroundingDinoForObjectDetection
    remove(folder)
    shelf = ws.Bank.init(folder, base=source.parent, include="model.encoder.*")
    names = [entry["name"] for entry in shelf.add(residuals[:4])]
    ws.teleport(residuals[0], source=source, target=target, over=source.parent, out=out, force=True)
    attached = LiveBank(kind.from_pretrained(None, config=kind.config_class(), state_dict=load_file(target)), folder)

    def seconds(work: Callable[[], object]) -> float:
        return timeit.timeit(work, number=1)

    def reload() -> None:
        with torch.no_grad():  # Weights are mapped lazily, and the first forward pass would pay for reading them.
            sum(parameter.view(-1)[::1024].sum() for parameter in kind.from_pretrained(out).parameters())

    first = [seconds(partial(attached.activate, name)) for name in names]
    later = statistics.median(seconds(partial(attached.activate, name)) for name in names * 3)
    loading = statistics.median(seconds(reload) for _ in range(5))
    print(f"\nSwitching a live model: {later:.3f} s; reloading it: {loading:.3f} s, {loading / later:.1f}× as long")
    print(
        f"A residual's first use: {statistics.median(first[1:]):.2f} s; the very first, which aligns the "
        f"layers: {first[0]:.2f} s"
    )
    remove(out)


def inspect(setup: Setup) -> None:
    first, second = (download(f"HuggingFaceTB/SmolLM2-135M{ending}") for ending in ("", "-Instruct"))
    commands: dict[str, Command] = {"ws inspect": [*WS, "inspect", first, second, "--json"]}
    results = {dtype: setup.work / f"inspect-{dtype}.json" for dtype in ("float32", "float64")}
    commands |= {
        f"{dtype} script": setup.script("full_svds", first, second, dtype, path) for dtype, path in results.items()
    }
    compare("Inspecting SmolLM2-135M against its Instruct model", commands, setup.work / "out", runs=setup.runs)
    ours = {layer.name: layer for layer in ws.inspect(first, second).layers}
    for dtype, path in results.items():
        theirs = json.loads(path.read_text())
        gaps = [abs(getattr(ours[each["name"]], key) - each[key]) for each in theirs for key in each if "angle" in key]
        print(f"Largest difference in an angle from the {dtype} script: {max(gaps):.1e}°")


CASES: dict[str, Callable[[Setup], None]] = {
    case.__name__: case for case in (analogy, teleport, large, ties, extract, scaling, bank, live, inspect)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for about 25 GB of inputs, which are built once")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--peers", type=Path, required=True, help="a virtual environment with mergekit and torch")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_intermixed_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for case in given.cases:
        CASES[case](Setup(given.work.resolve(), given.peers.resolve(), given.runs))
        for path in given.work.glob("out*"):
            remove(path)


if __name__ == "__main__":
    main()
