"""How several ranks come to write the same outputs."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from weightsurgery.checkpoint.staging import Destination
from weightsurgery.engine.ranks import Ranks
from weightsurgery.errors import SurgeryError
from weightsurgery.methods.emitter import Emitter


def require_one_plan(emitters: Sequence[Emitter], places: Sequence[Destination | None], ranks: Ranks) -> None:
    """Ranks write at offsets that each works out for itself, so any difference would corrupt the output."""
    if ranks.count == 1:
        return
    if None in places:
        raise SurgeryError("Several ranks cannot return one result in memory. Name an output with `out`.")
    digest = hashlib.sha256(repr([place and place.path.name for place in places]).encode())
    for surgery in (emitter.surgery for emitter in emitters):
        baggage = surgery.baggage
        listed = (surgery.target.tensors, surgery.updates, baggage.whole, baggage.new_rows, baggage.untied)
        files = [(name, hashlib.sha256(data).digest()) for name, data in baggage.files.items()]
        described = [surgery.record, surgery.target.metadata, surgery.target.shards, *map(list, listed), files]
        digest.update(ascii([*described, emitters[0].settings.name, sorted(surgery.own_source)]).encode())
    if ranks.announce(len(set(ranks.gather(digest.digest()))) > 1):
        raise SurgeryError("The ranks have different inputs, options or versions. Give them all the same command.")


def open_all(
    emitters: Sequence[Emitter], places: Sequence[Destination | None], staged: ExitStack, files: ExitStack, ranks: Ranks
) -> None:
    """Closing `files` completes the drafts, and closing `staged` publishes them."""
    drafts: list[Path | None] = []
    for emitter, place in zip(emitters, places, strict=True) if ranks.leads else ():
        drafts.append(
            staged.enter_context(replace(place, precious=emitter.surgery.precious).staged()) if place else None
        )
        emitter.open(files, drafts[-1])
    for emitter, draft in zip(emitters, ranks.announce(drafts), strict=True):
        if not ranks.leads:
            if not (draft and draft.parent.exists()):
                raise SurgeryError(f"Rank {ranks.rank} cannot see {draft}. Put -o on a file system that all share.")
            emitter.open(files, draft, guest=True)
