"""Does one job on one toy with one tool, and judges the result."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.architectures.jobs import Job
from benchmarks.architectures.judge import judge
from benchmarks.architectures.outcomes import Outcome, Verdict
from benchmarks.architectures.toys import Toy

# Writes the job's result to a path, or returns the failure.
Tool = Callable[[Toy, Job, Path], Outcome | None]

_JUDGING_CODE = [Path(__file__).with_name(name) for name in ("jobs.py", "judge.py", "live.py")]


def attempt(tool: Tool, toy: Toy, job: Job) -> Outcome:
    for name in job.finetunes:
        if name in toy.unmade_adapters:
            return Outcome(Verdict.NOT_APPLICABLE, toy.unmade_adapters[name])
    if job.command == "emit" and "lora" in toy.unmade_adapters and "head" in toy.unmade_adapters:
        return Outcome(Verdict.NOT_APPLICABLE, toy.unmade_adapters["lora"])  # PEFT takes no adapter of this model.
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        return tool(toy, job, out) or _judge_once(toy, job, out)


def _judge_once(toy: Toy, job: Job, out: Path) -> Outcome:
    """Loading takes most of a sweep's time, so a result is not judged again if the same bytes were right before."""
    digest = hashlib.sha256(repr(job).encode())
    files = sorted(path for path in out.rglob("*") if path.is_file())
    digest.update(repr([(path.relative_to(out), path.stat().st_size) for path in files]).encode())
    for path in (*files, *_JUDGING_CODE):
        digest.update(path.read_bytes())
    marker = toy.folder / "right" / digest.hexdigest()
    if marker.exists():
        return Outcome(Verdict.RIGHT)
    outcome = judge(toy, job, out)
    if outcome.verdict == Verdict.RIGHT:
        marker.parent.mkdir(exist_ok=True)
        marker.touch()
    return outcome
