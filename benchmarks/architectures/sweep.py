"""Runs jobs on the toys of many architectures, and reports on them."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path

from tqdm import tqdm

from benchmarks.architectures import report
from benchmarks.architectures.attempt import Tool, attempt
from benchmarks.architectures.jobs import JOBS, REQUIRED
from benchmarks.architectures.outcomes import Outcome, Row, Verdict
from benchmarks.architectures.run_mergekit import routes, run_mergekit
from benchmarks.architectures.run_ws import run_ws
from benchmarks.architectures.toys import Toy, cached_toy
from benchmarks.architectures.worker import Worker


def sweep(work: Path, model_types: list[str], jobs: list[str], peers: Path | None) -> None:
    """Print the failures and the counts, and write every outcome to `results.json` in `work`."""
    ours: dict[str, Row] = {}
    theirs: dict[str, Row] = {}
    no_toy: dict[str, str] = {}
    peer_jobs = [job for job in jobs if job in REQUIRED]
    with contextlib.closing(Worker()) as worker:
        for model_type in tqdm(model_types, disable=None):
            toy = _toy(worker, model_type, work)
            if isinstance(toy, str):
                no_toy[model_type] = toy
                continue
            outcomes = {job: _outcome(worker, run_ws, toy, job) for job in jobs}
            ours[model_type] = Row(toy.class_name, toy.group, outcomes)
            if peers and peer_jobs:
                outcomes = {job: _mergekit_outcome(worker, peers, toy, job) for job in peer_jobs}
                theirs[model_type] = Row(toy.class_name, toy.group, outcomes)
    tools = {tool: rows for tool, rows in {"ws": ours, "mergekit": theirs}.items() if rows}
    (work / "results.json").write_text(json.dumps(tools | {"no toy": no_toy}, default=dataclasses.asdict, indent=1))
    for model_type, reason in no_toy.items():
        print(f"no toy | {model_type} | {reason}")
    for tool, rows in tools.items():
        report.print_failures(tool, rows)
    print(f"\n{len(ours)} of {len(model_types)} architectures have a toy.")
    for tool, rows in tools.items():
        report.print_counts(tool, rows)


def _toy(worker: Worker, model_type: str, work: Path) -> Toy | str:
    try:
        return worker.call(cached_toy, model_type, work)
    except TimeoutError as error:
        return str(error)


def _outcome(worker: Worker, tool: Tool, toy: Toy, job: str) -> Outcome:
    try:
        return worker.call(attempt, tool, toy, JOBS[job])
    except TimeoutError as error:
        return Outcome(Verdict.CRASHED, str(error))


def _mergekit_outcome(worker: Worker, peers: Path, toy: Toy, job: str) -> Outcome:
    """Right, with the route as its reason, if any of mergekit's routes is. Otherwise the usual route's failure."""
    for route in routes(JOBS[job]):
        # Cached beside the toy, so that it is dropped when the toy is rebuilt.
        path = toy.folder / f"mergekit {job} {route}.json"
        if not path.exists():
            outcome = _outcome(worker, functools.partial(run_mergekit, peers, route), toy, job)
            path.write_text(json.dumps(dataclasses.asdict(outcome)))
        stored = json.loads(path.read_text())
        if stored["verdict"] == Verdict.RIGHT:
            return Outcome(Verdict.RIGHT, f"mergekit-{route}")
    return Outcome(Verdict(stored["verdict"]), stored["reason"])
