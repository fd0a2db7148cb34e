"""Turns a run's figures into its summary, or into a refusal."""

import math
from dataclasses import replace
from pathlib import Path

from weightsurgery.engine.sink import Sink
from weightsurgery.engine.stream import Tally
from weightsurgery.errors import SurgeryError, some
from weightsurgery.ops.summary import Summary
from weightsurgery.options import Options

# Errors as shares of the update's norm.
_MOST_DROPPED = 0.1
_MOST_ROUNDED = 0.5


def planned(sink: Sink, out: Path | None) -> Summary:
    """All that is known before any work. It counts stored tensors, not the weights in them."""
    plan = sink.plan
    touched = {name for name, view in plan.layout.items() if any(each.is_changed for each in plan.outputs_in(view))}
    changed = len(touched & plan.target.tensors.keys())
    copied = len(plan.target.tensors) - changed if sink.holds_model else 0
    return Summary(
        plan.record.get("operation", ""),
        out,
        changed,
        copied,
        added=len(plan.layout.keys() - plan.target.tensors.keys()),
        options=plan.record.get("options", {}),
        notes=plan.notes + sink.notes,
        dry_run=sink.options.get("dry_run", False),
    )


def measured(summary: Summary, sink: Sink, tally: Tally) -> Summary:
    plan, options = sink.plan, sink.options
    brings_values = any(output.original is None or output.new_rows for output in plan.outputs.values())
    if plan.guarded and not (tally.update or tally.dropped or brings_values):
        raise SurgeryError("The update is zero, so the result would equal the target. Was it trained?")
    lost = min(1.0, tally.rounding / tally.update) if tally.update else 0.0
    if lost > _MOST_ROUNDED**2 and plan.guarded and not options.get("lossy"):
        wider = "--dtype float64" if options.get("dtype") == "float32" else "--dtype float32"
        raise SurgeryError(
            f"Rounding to the output's dtype would leave the update off by {math.sqrt(lost):.0%} of its norm. "
            f"Use {wider} or --emit residual, or accept the loss with --lossy."
        )
    if tally.dropped > _MOST_DROPPED**2 * tally.compressed and not _accepts_loss(options):
        raise SurgeryError(
            f"This form would leave the matrices' update off by {math.sqrt(tally.dropped / tally.compressed):.1%} of "
            "its norm. "
            "Store it as a dense residual, or accept the loss with --lossy (for low rank: --rank N or --energy E)."
        )
    if plan.moves:
        plain = tally.update + tally.dropped + tally.shrinkage
        summary = replace(summary, distance_from_addition=math.sqrt(tally.departure / plain) if plain > 0 else 0.0)
    if plan.compresses or sink.compresses:
        summary = replace(summary, kept=1 - tally.dropped / ((tally.update + tally.dropped) or 1))
    if tally.unrotated:
        note = f"{tally.unrotated} layers do not determine their singular vectors, and stayed in weight space."
        summary = replace(summary, notes=(*summary.notes, note))
    spoilt = [name for name, (update, error) in sink.rounding.items() if error > _MOST_ROUNDED**2 * update > 0]
    if spoilt and plan.guarded:
        note = f"Rounding erased most of the update to {some(spoilt, 8)}. A wider --dtype or --emit residual keeps it."
        summary = replace(summary, notes=(*summary.notes, note))
    return replace(summary, lost_to_rounding=lost)


def _accepts_loss(options: Options) -> bool:
    return bool(options.get("lossy") or options.get("rank") or options.get("energy"))
