"""Where a surgery's outputs go, and how the ranks come to write the same ones."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from weightsurgery.checkpoint.folder import WEIGHT_SUFFIXES
from weightsurgery.checkpoint.locate import PathLike
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.staging import Destination
from weightsurgery.engine.ranks import Ranks
from weightsurgery.errors import SurgeryError
from weightsurgery.methods.plan import Emitter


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
    place = Destination(path, is_folder, force).check(inputs)
    return place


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
