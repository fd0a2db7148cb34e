"""Does a job with mergekit, in one long-lived process of its own environment."""

import functools
import json
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.architectures.jobs import FULL_RANK, Job
from benchmarks.architectures.outcomes import Outcome, Verdict
from benchmarks.architectures.toys import Toy

_SERVER = Path(__file__).parents[1] / "peers" / "mergekit_server.py"


def routes(job: Job) -> tuple[str, ...]:
    """The ways in which mergekit can do a job, which `mergekit_server.py` explains.

    The usual one is last, because it can take minutes on an architecture that mergekit has to infer.
    """
    return ("extract-lora --embed-lora", "extract-lora") if job.command == "emit" else ("pytorch", "yaml")


def run_mergekit(environment: Path, route: str, toy: Toy, job: Job, out: Path) -> Outcome | None:
    """Write the job's result to `out`, or return the failure.

    mergekit has no exception of its own for refusing, so whatever it raises counts as a refusal.
    """
    request = {"route": route, "recipe": _recipe(toy, job), "rank": FULL_RANK, "out": str(out)}
    server = _server(environment)
    assert server.stdin and server.stdout
    print(json.dumps(request), file=server.stdin, flush=True)
    reply = server.stdout.readline()
    if not reply:
        _server.cache_clear()
        return Outcome(Verdict.CRASHED, f"mergekit ended with status {server.wait()}")
    error = json.loads(reply)["error"]
    return Outcome(Verdict.REFUSED, error) if error else None


def _recipe(toy: Toy, job: Job) -> dict[str, Any]:
    """The job as task arithmetic. Its base is the model that the job puts the update onto, whose config is kept."""
    source = toy.folder / "source"
    weights = {}
    for name, weight in job.finetunes.items():
        is_adapter = (toy.folder / name / "adapter_config.json").exists()
        weights[f"{source}+{toy.folder / name}" if is_adapter else str(toy.folder / name)] = weight
    if job.onto != "source":
        # target + (tuned − target) − (source − target) = target + (tuned − source)
        weights[str(source)] = -sum(job.finetunes.values())
    return {
        "merge_method": "task_arithmetic",
        "base_model": str(toy.folder / job.onto),
        "models": [{"model": model, "parameters": {"weight": weight}} for model, weight in weights.items()],
    }


@functools.cache
def _server(environment: Path) -> subprocess.Popen[str]:
    command = [environment / "bin" / "python", _SERVER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
