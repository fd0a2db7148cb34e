"""Carries out plans: stages their outputs, shares their work among threads, devices and ranks, and publishes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import TypeVar

from weightsurgery.delta.parents import Claim
from weightsurgery.engine import execute
from weightsurgery.engine.cost import Cost
from weightsurgery.engine.device import Device, choose
from weightsurgery.engine.execute import Step
from weightsurgery.engine.ranks import RankLost, joined
from weightsurgery.engine.rendezvous import open_all, require_one_plan
from weightsurgery.engine.sink import Job, Sink, StepResult
from weightsurgery.engine.staging import Destination
from weightsurgery.engine.stream import Tally
from weightsurgery.engine.work import Workspace
from weightsurgery.linalg.arrays import Put
from weightsurgery.options import Options

Report = TypeVar("Report")
Results = list[tuple[int, StepResult]]
"""Each with the number of its sink."""
Jobs = list[tuple[int, Job]]


def run(
    sinks: Sequence[Sink],
    destinations: Sequence[Destination | None],
    conclude: Callable[[Sink, Tally], Report],
    options: Options,
    workspace: Workspace | None = None,
) -> list[Report]:
    """Fill the sinks together, so that they share each layer's linear algebra. All outputs appear, or none.

    `conclude` judges a sink's figures and closes it. It runs on the leading rank, before anything is published.
    A layer's factorizations are dropped after its jobs, unless there is a `workspace` on the CPU to keep them in.
    """
    layers: dict[str, Jobs] = {}
    for index, sink in enumerate(sinks):
        for job in sink.jobs():
            layers.setdefault(job.layer, []).append((index, job))
    tallies, reports = [Tally() for _ in sinks], []

    def consume(results: Results) -> None:
        for index, result in results:
            tallies[index] += result.tally
            if result.then:
                result.then(sinks[index])

    with joined(options.get("distributed", False)) as ranks:
        device = choose(options.get("device", "auto"), sum(_cost(jobs).operations for jobs in layers.values()), ranks)
        require_one_plan(sinks, destinations, ranks)
        with ExitStack() as staged, ExitStack() as files, device.ready():
            open_all(sinks, destinations, staged, files, ranks)
            steps = _checks(sinks) + _streamed(sinks)
            steps += [_layer_step(jobs, device, workspace) for jobs in layers.values()]
            workers, progress = options.get("workers"), options.get("progress", False)
            execute.run(steps, consume, workers=workers, progress=progress, ranks=ranks)
            for file in {file for sink in sinks for file in sink.plan.opened}:
                file.require_unchanged()
            if not ranks.leads:
                files.close()  # A network file system sends a client's writes when it closes the file.
            if ranks.gather():
                reports = list(map(conclude, sinks, tallies))
        with suppress(RankLost) if ranks.leads else nullcontext():  # The output stands, whoever goes now.
            reports = ranks.announce(reports)
    return reports


def _checks(sinks: Sequence[Sink]) -> list[Step[Results]]:
    claims = {(claim.original.label, claim.digest): claim for sink in sinks for claim in sink.plan.claims}
    return [Step(partial(_checked, claim), claim.original.nbytes) for claim in claims.values()]


def _checked(claim: Claim) -> Results:
    claim.check()
    return []


def _streamed(sinks: Sequence[Sink]) -> list[Step[Results]]:
    return [
        Step(partial(_numbered, index, step), step.size, lane=f"{index} {step.lane}")
        for index, sink in enumerate(sinks)
        for step in sink.steps()
    ]


def _numbered(index: int, step: Step[StepResult]) -> Results:
    return [(index, step.work())]


def _cost(jobs: Jobs) -> Cost:
    """Jobs on one layer share the factorizations, and each further one adds a result."""
    first = jobs[0][1]
    return first.update.cost + Cost(4 * first.like.size * (len(jobs) - 1))


def _layer_step(jobs: Jobs, device: Device, workspace: Workspace | None) -> Step[Results]:
    size = sum(job.like.nbytes for _, job in jobs)
    return device.step(partial(_compute, jobs, workspace), size, _cost(jobs), "whole tensors")


def _compute(jobs: Jobs, kept: Workspace | None, put: Put) -> Results:
    workspace, results = kept or Workspace(put), []
    for index, job in jobs:
        outcome = job.update.compute(workspace)
        results += [(index, job.finish(outcome, workspace)), (index, StepResult(outcome.tally))]
    return results
