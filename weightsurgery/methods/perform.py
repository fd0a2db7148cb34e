"""Carries out surgeries: stages their outputs, runs their steps, judges the figures and publishes."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from weightsurgery.checkpoint.folder import WEIGHT_SUFFIXES
from weightsurgery.checkpoint.locate import PathLike
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.staging import Destination
from weightsurgery.engine import execute
from weightsurgery.engine.device import Device, algebra_cost, choose
from weightsurgery.engine.execute import Step
from weightsurgery.engine.stream import Tally
from weightsurgery.errors import SurgeryError
from weightsurgery.methods.emit_checkpoint import CheckpointEmitter
from weightsurgery.methods.emit_peft import PeftEmitter
from weightsurgery.methods.emit_residual import ResidualEmitter
from weightsurgery.methods.options import Settings
from weightsurgery.methods.plan import Bench, Deferred, Emitter, Piece, Surgery
from weightsurgery.methods.summary import Summary

_EMITTERS: dict[str, Callable[[Surgery, Settings], Emitter]] = {
    "checkpoint": CheckpointEmitter,
    "residual": ResidualEmitter,
    "peft": PeftEmitter,
}
_MOST_DROPPED = 0.01
_MOST_ROUNDED = 0.5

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
    deferred: dict[str, list[tuple[int, Deferred]]] = {}
    for index, emitter in enumerate(emitters):
        for name, update in emitter.deferred().items():
            deferred.setdefault(name, []).append((index, update))
    bases = {name: surgeries[users[0][0]].base(name) for name, users in deferred.items()}
    algebra = [bases[name] for name, users in deferred.items() if users[0][1].algebra]
    device = choose(settings.device, algebra_cost(algebra))
    summaries = [_planned(s, settings, d.path if d else None) for s, d in zip(surgeries, destinations, strict=True)]
    summaries = [
        replace(each, notes=each.notes + emitter.notes) for each, emitter in zip(summaries, emitters, strict=True)
    ]
    if settings.dry_run:
        return summaries
    tallies = [Tally() for _ in surgeries]

    def consume(pieces: Pieces) -> None:
        for index, piece in pieces:
            tallies[index] += piece.tally
            if piece.then:
                piece.then()

    with ExitStack() as staged:
        drafts = [
            staged.enter_context(replace(place, precious=surgery.precious).staged()) if place else None
            for place, surgery in zip(destinations, surgeries, strict=True)
        ]
        with ExitStack() as files:
            steps: list[Step[Pieces]] = []
            for index, (emitter, draft) in enumerate(zip(emitters, drafts, strict=True)):
                emitter.open(files, draft)
                steps += [Step(partial(_tagged, index, s), s.size, lane=f"{index} {s.lane}") for s in emitter.steps()]
            for name, users in deferred.items():
                copies = max(update.copies for _, update in users) + 2 * len(users)
                work = partial(_compute, name, users, emitters, device)
                steps.append(
                    Step(work, bases[name].nbytes * len(users), 4 * copies * bases[name].size, "whole tensors")
                )
            execute.run(steps, consume, workers=settings.workers, progress=settings.progress, memory=device.memory())
            results = [emitter.close() for emitter in emitters]
        return [
            replace(_measured(summary, surgery, tally, settings), **result)
            for summary, surgery, tally, result in zip(summaries, surgeries, tallies, results, strict=True)
        ]


def destination(
    out: PathLike | None, stem: str, target: Checkpoint, inputs: Iterable[Path], *, is_folder: bool = False, force: bool
) -> Destination | None:
    """Where the output goes, checked; None for a result in memory."""
    if out is None and target.form in ("numpy", "torch") and not is_folder:
        return None
    if out is not None and not os.fspath(out):
        raise SurgeryError("-o is empty. Name the output.")
    path = Path(out).expanduser() if out is not None else Path(stem + ("" if is_folder else ".safetensors"))
    if path.suffix in WEIGHT_SUFFIXES and (is_folder or path.suffix != ".safetensors"):
        form = "a folder with its side files: drop the suffix" if is_folder else "a safetensors file: use that suffix"
        raise SurgeryError(f"{path} would be misnamed. The output is {form}.")
    place = Destination(path, is_folder, force)
    place.check(inputs)
    return place


def _tagged(index: int, step: Step[Piece]) -> Pieces:
    return [(index, step.work())]


def _compute(name: str, users: Sequence[tuple[int, Deferred]], emitters: Sequence[Emitter], device: Device) -> Pieces:
    bench, pieces = Bench(device), []
    for index, update in users:
        outcome = update.compute(bench)
        piece = emitters[index].finish(name, outcome, bench)
        pieces += [(index, piece), (index, Piece(outcome.tally))]
    return pieces


def _planned(surgery: Surgery, settings: Settings, out: Path | None) -> Summary:
    touched = {*surgery.updates, *surgery.baggage.whole, *surgery.baggage.new_rows}
    changed = len(touched & surgery.target.tensors.keys())
    copied = len(surgery.target.tensors) - changed if settings.emit == "checkpoint" else 0
    operation, options, notes = (
        surgery.record.get("operation", ""),
        surgery.record.get("options", {}),
        surgery.baggage.notes,
    )
    return Summary(
        operation, out, changed, copied, len(touched) - changed, options, notes=notes, dry_run=settings.dry_run
    )


def _measured(summary: Summary, surgery: Surgery, tally: Tally, settings: Settings) -> Summary:
    if surgery.guarded and not (tally.update or tally.dropped or surgery.baggage.whole or surgery.baggage.new_rows):
        raise SurgeryError("The update is zero, so the result would equal the target. Was it trained?")
    lost = min(1.0, tally.rounding / tally.update) if tally.update else 0.0
    if lost > _MOST_ROUNDED and surgery.guarded and not settings.lossy:
        wider = "--dtype float32" if settings.float_dtype != "F32" else "--dtype float64"
        raise SurgeryError(
            f"Rounding to the output's dtype would lose {lost:.0%} of the update, which is too small for it. "
            f"Use {wider} or --emit residual, or accept the loss with --lossy."
        )
    if tally.dropped > _MOST_DROPPED * tally.compressed and not settings.accepts_loss:
        raise SurgeryError(
            f"This form would keep only {1 - tally.dropped / tally.compressed:.1%} of the update to the matrices. "
            "Store it as a dense residual, or accept the loss with --lossy (for low rank: --rank N or --energy E)."
        )
    plain = tally.update + tally.dropped + tally.shrinkage
    notes = summary.notes
    if tally.unrotated:
        notes += (f"{tally.unrotated} layers do not determine their singular vectors, and stayed in weight space.",)
    return replace(
        summary,
        distance_from_addition=(math.sqrt(tally.departure / plain) if plain > 0 else 0.0)
        if surgery.reports_distance
        else None,
        kept=1 - tally.dropped / ((tally.update + tally.dropped) or 1)
        if summary.operation == "extract" or settings.emit == "peft"
        else None,
        lost_to_rounding=lost,
        notes=notes,
    )
