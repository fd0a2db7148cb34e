"""Carries out surgeries: stages their outputs, runs their steps, judges the figures and publishes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from weightsurgery.engine import execute
from weightsurgery.engine.cost import Cost
from weightsurgery.engine.device import Device, choose
from weightsurgery.engine.execute import Step
from weightsurgery.engine.ranks import RankLost, joined
from weightsurgery.engine.stream import Tally
from weightsurgery.linalg.arrays import Put
from weightsurgery.methods.emit_checkpoint import CheckpointEmitter
from weightsurgery.methods.emit_peft import PeftEmitter
from weightsurgery.methods.emit_residual import ResidualEmitter
from weightsurgery.methods.emitter import Emitter, Piece
from weightsurgery.methods.options import Settings
from weightsurgery.methods.outputs import destination
from weightsurgery.methods.plan import Bench, Deferred, Surgery
from weightsurgery.methods.rendezvous import open_all, require_one_plan
from weightsurgery.methods.summary import Summary
from weightsurgery.methods.verdict import measured, planned

_EMITTERS: dict[str, Callable[[Surgery, Settings], Emitter]] = {
    "checkpoint": CheckpointEmitter,
    "residual": ResidualEmitter,
    "peft": PeftEmitter,
}

Pieces = list[tuple[int, Piece]]


def perform(surgeries: Sequence[Surgery], settings: Settings) -> list[Summary]:
    """Do surgeries on one target together, so that they share each layer's linear algebra. All succeed or none."""
    emitters = [_EMITTERS[settings.emit](surgery, settings) for surgery in surgeries]
    destinations = [
        destination(
            s.out or settings.out, s.stem, s.target, s.inputs, is_folder=emitter.is_folder, force=settings.force
        )
        for s, emitter in zip(surgeries, emitters, strict=True)
    ]
    summaries = [
        planned(emitter, place.path if place else None) for emitter, place in zip(emitters, destinations, strict=True)
    ]
    layers = _layers(emitters)
    operations = sum(layer.cost.operations for layer in layers)
    if settings.dry_run:
        choose(settings.device, 0)
        return summaries
    tallies = [Tally() for _ in surgeries]

    def consume(pieces: Pieces) -> None:
        for index, piece in pieces:
            tallies[index] += piece.tally
            if piece.then:
                piece.then(emitters[index])

    with joined(settings.distributed) as ranks:
        device = choose(settings.device, operations, ranks)
        require_one_plan(emitters, destinations, ranks)
        with ExitStack() as staged, ExitStack() as files, device.ready():
            open_all(emitters, destinations, staged, files, ranks)
            steps = _steps(emitters, layers, device)
            execute.run(steps, consume, workers=settings.workers, progress=settings.progress, ranks=ranks)
            if not ranks.leads:
                files.close()  # A network file system sends a client's writes when it closes the file.
            if ranks.gather():
                summaries = [
                    replace(measured(summary, emitter.surgery, tally, settings), **emitter.close())
                    for summary, emitter, tally in zip(summaries, emitters, tallies, strict=True)
                ]
        with suppress(RankLost) if ranks.leads else nullcontext():  # The output stands, whoever goes now.
            summaries = ranks.announce(summaries)
    return summaries


class _Layer(NamedTuple):
    """One tensor's deferred updates, each with its emitter's number."""

    name: str
    users: list[tuple[int, Deferred]]
    size: int
    cost: Cost


def _layers(emitters: Sequence[Emitter]) -> list[_Layer]:
    deferred: dict[str, list[tuple[int, Deferred]]] = {}
    for index, emitter in enumerate(emitters):
        for name, update in emitter.deferred().items():
            deferred.setdefault(name, []).append((index, update))
    layers = []
    for name, users in deferred.items():
        base, first = emitters[users[0][0]].surgery.base(name), users[0][1]
        # They share the factorizations, and each further one adds a result.
        cost = first.cost + Cost(4 * base.size * (len(users) - 1))
        layers.append(_Layer(name, users, base.nbytes * len(users), cost))
    return layers


def _steps(emitters: Sequence[Emitter], layers: Sequence[_Layer], device: Device) -> list[Step[Pieces]]:
    streamed = [
        Step(partial(_tagged, index, step), step.size, lane=f"{index} {step.lane}")
        for index, emitter in enumerate(emitters)
        for step in emitter.steps()
    ]
    return streamed + [
        device.step(partial(_compute, layer, emitters), layer.size, layer.cost, "whole tensors") for layer in layers
    ]


def _tagged(index: int, step: Step[Piece]) -> Pieces:
    return [(index, step.work())]


def _compute(layer: _Layer, emitters: Sequence[Emitter], put: Put) -> Pieces:
    bench, pieces = Bench(put), []
    for index, update in layer.users:
        outcome = update.compute(bench)
        piece = emitters[index].finish(layer.name, outcome, bench)
        pieces += [(index, piece), (index, Piece(outcome.tally))]
    return pieces
