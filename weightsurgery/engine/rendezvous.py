"""How several ranks come to write the same outputs."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from weightsurgery.engine.ranks import Ranks
from weightsurgery.engine.sink import Sink
from weightsurgery.engine.staging import Destination
from weightsurgery.errors import SurgeryError


def require_one_plan(sinks: Sequence[Sink], places: Sequence[Destination | None], ranks: Ranks) -> None:
    """Ranks write at offsets that each works out for itself, so any difference would corrupt the output."""
    if ranks.count == 1:
        return
    if None in places:
        raise SurgeryError("Several ranks cannot return one result in memory. Name an output with `out`.")
    digest = hashlib.sha256(repr([place and place.path.name for place in places]).encode())
    for sink in sinks:
        plan = sink.plan
        outputs = [(name, each.is_changed, each.exact, each.base.shape) for name, each in plan.outputs.items()]
        files = [(name, hashlib.sha256(data).digest()) for name, data in plan.files.items()]
        form = [plan.target.metadata, plan.target.shards, list(plan.layout), sink.options.get("name")]
        digest.update(ascii([plan.record, outputs, files, form]).encode())
    if ranks.announce(len(set(ranks.gather(digest.digest()))) > 1):
        raise SurgeryError("The ranks have different inputs, options or versions. Give them all the same command.")


def open_all(
    sinks: Sequence[Sink], places: Sequence[Destination | None], staged: ExitStack, files: ExitStack, ranks: Ranks
) -> None:
    """Closing `files` completes the drafts, and closing `staged` publishes them."""
    drafts: list[Path | None] = []
    if ranks.leads:
        for sink, place in zip(sinks, places, strict=True):
            draft = staged.enter_context(replace(place, precious=sink.plan.precious).staged()) if place else None
            drafts.append(draft)
            sink.open(files, draft)
            if place and draft:
                place.check_draft(draft)
    for sink, draft in zip(sinks, ranks.announce(drafts), strict=True):
        if not ranks.leads:
            if not (draft and draft.parent.exists()):
                raise SurgeryError(f"Rank {ranks.rank} cannot see {draft}. Put -o on a file system that all share.")
            sink.open(files, draft, guest=True)
