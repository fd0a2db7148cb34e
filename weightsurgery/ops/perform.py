"""Carries out plans into the format that the options ask for, and sums each up."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from weightsurgery.engine.device import choose
from weightsurgery.engine.plan import Plan
from weightsurgery.engine.run import run
from weightsurgery.engine.sink import Sink
from weightsurgery.engine.staging import Destination
from weightsurgery.engine.stream import Tally
from weightsurgery.formats.destination import destination
from weightsurgery.formats.registry import sink_for, sinks
from weightsurgery.ops.summary import Summary
from weightsurgery.ops.verdict import measured, planned
from weightsurgery.options import Options, PathLike, only_with


def require_effect(options: Options, *, compresses: bool = False) -> None:
    """Refuse the options that `--emit`'s format would ignore. An operation that `compresses` honours a rank itself."""
    sink = sink_for(options["emit"])
    if not sink.compresses and not compresses:
        compressing = " or ".join(name for name, each in sinks().items() if each.compresses)
        only_with(f"--emit {compressing}", options, "rank", "energy")
    if not sink.is_named:
        only_with("--emit " + " or ".join(name for name, each in sinks().items() if each.is_named), options, "name")


def perform(plans: Sequence[Plan], options: Options, folder: PathLike | None = None) -> list[Summary]:
    """Plans for one target run together, and share each layer's linear algebra. All succeed or none.

    With a `folder`, each output goes there under its plan's stem.
    """
    outputs = [sink_for(options["emit"])(plan, options) for plan in plans]
    places = [_destination(sink, folder) for sink in outputs]
    summaries = {
        sink: planned(sink, place.path if place else None) for sink, place in zip(outputs, places, strict=True)
    }
    if options.get("dry_run"):
        choose(options.get("device", "auto"), 0)
        return list(summaries.values())

    def conclude(sink: Sink, tally: Tally) -> Summary:
        return replace(measured(summaries[sink], sink, tally), **sink.close())

    return run(outputs, places, conclude, options)


def _destination(sink: Sink, folder: PathLike | None) -> Destination | None:
    """None for a result in memory."""
    plan, out = sink.plan, sink.options.get("out")
    named = plan.stem + ("" if sink.is_folder else ".safetensors")
    if folder is not None:
        out = Path(folder) / named
    if out is None and plan.target.in_memory and not sink.is_folder:
        return None
    force = sink.options.get("force", False)
    return destination(named if out is None else out, plan.inputs, is_folder=sink.is_folder, force=force)
