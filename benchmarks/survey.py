"""Every surgery on inputs of several shapes, by command line and by Python API: python -m benchmarks.survey WORK

It needs no download and no peer. `--devices cpu cuda` runs each job on both, and compares their outputs.
"""

import argparse
import contextlib
import fnmatch
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import weightsurgery as ws
from benchmarks import inputs
from benchmarks.timing import WS, largest_difference, measure, remove

SHAPES: dict[str, tuple[inputs.Shapes, str]] = {
    "tiny": (inputs.decoder(2, 64, 160), "float32"),
    "many": ({f"experts.{index}.weight": (96, 40) for index in range(10_000)}, "bfloat16"),
    "half": (inputs.decoder(8, 768, 2304), "float16"),
    "single": (inputs.decoder(8, 768, 2304), "float32"),
    "7B-block": (inputs.decoder(1, 4096, 14336), "bfloat16"),
    "embedding": ({"embed_tokens.weight": (128_256, 4096)}, "bfloat16"),
}


class Job(NamedTuple):
    line: str
    call: Callable[..., object]


_MOVE, _EXTRACT = "--src source --tgt target", "extract --base source --tuned tuned"
_MODELS: dict[str, Any] = {"source": "source", "target": "target"}


def _move(command: str, **finetune: Any) -> Job:
    flags = " ".join(f"--{key} {value}" for key, value in finetune.items())
    return Job(f"{command} {_MOVE} {flags}", lambda **given: getattr(ws, command)(**_MODELS, **finetune, **given))


def _merge(method: str, **parameters: float) -> Job:
    flags = " ".join(f"--{key} {value}" for key, value in parameters.items())
    return Job(
        f"merge --method {method} {flags} --base source target tuned",
        lambda **given: ws.merge(["target", "tuned"], method=method, base="source", parameters=parameters, **given),
    )


JOBS = {
    "analogy": _move("analogy", tuned="tuned"),
    "teleport": _move("teleport", tuned="tuned"),
    "teleport-lora": _move("teleport", residual="lora"),
    "paramdelta": _move("paramdelta", tuned="tuned", space="spectral"),
    "apply-lora": Job("apply --base source --residual lora", lambda **given: ws.apply("lora", base="source", **given)),
    "extract-dense": Job(_EXTRACT, lambda **given: ws.extract(base="source", tuned="tuned", **given)),
    "extract-lora": Job(
        f"{_EXTRACT} --rank 32", lambda **given: ws.extract(base="source", tuned="tuned", rank=32, **given)
    ),
    "extract-svft": Job(
        f"{_EXTRACT} --kind svft --lossy",
        lambda **given: ws.extract(base="source", tuned="tuned", kind="svft", lossy=True, **given),
    ),
    "decompose": Job("decompose source", lambda **given: ws.decompose("source", **given)),
    "inspect": Job("inspect source target", lambda out, **given: ws.inspect("source", "target", **given)),
    "merge-slerp": _merge("slerp", t=0.5),
    "merge-ties": _merge("ties", density=0.5),
    "merge-dare": _merge("dare_ties", density=0.5),
    "merge-della": _merge("della", density=0.5),
    "merge-tsv": _merge("tsv"),
    "bank-build": Job(
        "bank build bank --all --tgt target", lambda **given: ws.Bank("bank").build(target="target", **given)
    ),
}


def prepare(shape: str) -> None:
    """In the working folder."""
    inputs.family(Path(), *SHAPES[shape])
    if not Path("lora").exists():
        ws.extract(base="source", tuned="tuned", rank=16, out="lora")
    if not Path("bank").exists():
        ws.Bank.init("bank", base="source").add(["lora"])


def time_job(job: Job, device: str, out: Path, *, api: bool) -> list[str]:
    cells = ["-"]
    if api:
        start = time.perf_counter()
        job.call(out=out, device=device)
        cells = [f"{time.perf_counter() - start:.2f}"]
        remove(out)
    writes = [] if job.line.startswith("inspect") else ["-o", str(out)]
    cost = measure([*WS, *job.line.split(), "--device", device, *writes])
    return [f"{cost.seconds:.2f}", *cells, f"{cost.mebibytes:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for about 10 GB of inputs, which are built once")
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--jobs", nargs="*", default=["*"], help=f"globs on: {', '.join(JOBS)}")
    parser.add_argument("--devices", nargs="*", default=["cpu"])
    parser.add_argument("--no-api", action="store_true", help="time the command line only")
    given = parser.parse_args()
    names = [name for name in JOBS if any(fnmatch.fnmatch(name, glob) for glob in given.jobs)]
    print("| Input | Job | Device | CLI s | API s | Peak MiB | Largest difference from the first device |")
    print("|---" * 7 + "|")
    for shape in given.shapes:
        (given.work / shape).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(given.work / shape):
            prepare(shape)
            outs = [Path(f"out-{index}") for index in range(len(given.devices))]
            for name in names:
                list(map(remove, outs))
                for device, out in zip(given.devices, outs, strict=True):
                    cells = time_job(JOBS[name], device, out, api=not given.no_api)
                    # Low-rank factors are determined only up to their signs.
                    comparable = out != outs[0] and out.exists() and name != "extract-lora"
                    gap = f"{largest_difference(outs[0], out):.1e}" if comparable else "-"
                    print("|", " | ".join([shape, name, device, *cells, gap]), "|", flush=True)
            list(map(remove, outs))


if __name__ == "__main__":
    main()
