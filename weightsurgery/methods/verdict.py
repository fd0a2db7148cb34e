"""Turns a surgery's figures into its summary, or into a refusal."""

import math
from dataclasses import replace
from pathlib import Path

from weightsurgery.engine.stream import Tally
from weightsurgery.errors import SurgeryError
from weightsurgery.methods.emitter import Emitter
from weightsurgery.methods.options import Settings
from weightsurgery.methods.plan import Surgery
from weightsurgery.methods.summary import Summary

_MOST_DROPPED = 0.01
_MOST_ROUNDED = 0.5


def planned(emitter: Emitter, out: Path | None) -> Summary:
    surgery, settings = emitter.surgery, emitter.settings
    touched = {*surgery.updates, *surgery.baggage.whole, *surgery.baggage.new_rows}
    changed = len(touched & surgery.target.tensors.keys())
    copied = len(surgery.target.tensors) - changed if settings.emit == "checkpoint" else 0
    operation, options = surgery.record.get("operation", ""), surgery.record.get("options", {})
    notes = surgery.baggage.notes + emitter.notes
    return Summary(
        operation, out, changed, copied, len(touched) - changed, options, notes=notes, dry_run=settings.dry_run
    )


def measured(summary: Summary, surgery: Surgery, tally: Tally, settings: Settings) -> Summary:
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
