"""A bank holds many residuals of one source, and builds models from them for any target."""

import hashlib
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from filelock import FileLock

from weightsurgery.checkpoint import documents
from weightsurgery.checkpoint.compare import exact_digest
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.locate import CheckpointLike, PathLike
from weightsurgery.checkpoint.model import Checkpoint, is_weight, record
from weightsurgery.checkpoint.names import match
from weightsurgery.checkpoint.selection import Globs
from weightsurgery.checkpoint.sidefiles import without_paths
from weightsurgery.checkpoint.staging import Destination
from weightsurgery.checkpoint.tensor import MemoryTensor
from weightsurgery.checkpoint.writer import write_file
from weightsurgery.errors import SurgeryError, refuse_all, some
from weightsurgery.methods.merge.plan import merged
from weightsurgery.methods.merge.run import described, recipe_for
from weightsurgery.methods.move import Align, plan_moves
from weightsurgery.methods.options import Options, Settings, finite_scale, one_of
from weightsurgery.methods.perform import perform
from weightsurgery.methods.summary import Summary
from weightsurgery.residual.bank import SIDE, SOURCE, Shelf, checksum
from weightsurgery.residual.load import ResidualLike, load_finetune
from weightsurgery.residual.model import Residual

_AT_ONCE = 64


class Bank:
    """Changes take a lock, and write a residual's file before the manifest that names it. Reading needs no lock."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser()
        Shelf.read(self.folder)

    @classmethod
    def init(
        cls,
        folder: PathLike,
        *,
        base: CheckpointLike,
        include: Globs = (),
        exclude: Globs = (),
        over: CheckpointLike | None = None,
    ) -> "Bank":
        """Make a bank with its own copy of the source, or of the tensors that its residuals will touch."""
        path, settings = Path(folder).expanduser(), Settings(include=include, exclude=exclude, over=over)
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise SurgeryError(f"{path} already exists. A bank starts in a new or empty folder.")
        source = settings.open(base, "base")
        settings.check(source.tensors)
        kept = {name: tensor for name, tensor in source.tensors.items() if settings.keeps(name)}
        if not kept:
            raise SurgeryError("--include and --exclude leave no tensor for the bank.")
        omitted = {n: exact_digest(t) if is_weight(n, t) else "" for n, t in source.tensors.items() if n not in kept}
        files = {
            name: MemoryTensor(name, np.frombuffer(without_paths(name, data), np.uint8))
            for name, data in (source.files or source.nearby).items()
        }
        destination = Destination(path, is_folder=True, precious=True).check(source.paths)
        with destination.staged() as draft:
            write_file(draft / SOURCE, kept, {**source.aliases, "omitted": documents.compact(omitted)})
            if files:
                write_file(draft / SIDE, files, {})
            sums = {file.name: checksum(file) for file in sorted(draft.iterdir())}
            Shelf(draft, {**source.identity, "tensors": len(kept), "files": sums}, {}).write()
        return cls(path)

    def list(self) -> Document:
        shelf = Shelf.read(self.folder)
        return {"source": shelf.source, "residuals": [*shelf.residuals.values()]}

    def show(self, name: str) -> Document:
        """A residual's entry, with how it was made and the tensors that it changes."""
        shelf = Shelf.read(self.folder)
        residual = shelf.residual(name)
        return shelf.entry(name) | {"record": residual.record, "tensor_names": residual.names}

    def add(
        self, residuals: Sequence[ResidualLike], *, name: str | None = None, force: bool = False, **options: Any
    ) -> Sequence[Document]:
        """Check residuals, adapters or tuned models against the source and store them, all or none."""
        residuals = [residuals] if isinstance(residuals, str | os.PathLike | Residual | Mapping) else residuals
        if name is not None and (len(residuals) != 1 or not name.strip()):
            raise SurgeryError("--name needs some text, and names one residual. Add them one at a time.")
        settings, source = (
            Settings(emit="residual", allow_unrelated=True, **options),
            Shelf.read(self.folder).checkpoint(),
        )
        finetunes = [_within(load_finetune(each, "residual"), source) for each in residuals]
        names = [name or _name_for(each) for each in finetunes]
        settings.check(source.tensors, *(each.names for each in finetunes))
        self._require_free(Shelf.read(self.folder), names, force)
        slugs = ("-".join([*re.findall("[a-z0-9]+", each.lower()[:40]), uuid.uuid4().hex[:12]]) for each in names)
        files = [f"residuals/{slug}.safetensors" for slug in slugs]
        surgeries = [
            replace(surgery, name=own, out=self.folder / file, precious=True, record=finetune.record or surgery.record)
            for own, file, finetune, surgery in zip(
                names,
                files,
                finetunes,
                plan_moves(
                    finetunes,
                    source,
                    source,
                    "addition",
                    1,
                    record("bank add", {}, {"source": source.identity}),
                    settings,
                ),
                strict=True,
            )
        ]
        (self.folder / "residuals").mkdir(exist_ok=True)
        try:
            for start in range(0, len(surgeries), _AT_ONCE):
                perform(surgeries[start : start + _AT_ONCE], settings)
            entries = [self._entry(own, file) for own, file in zip(names, files, strict=True)]
            with FileLock(self.folder / ".lock"):
                shelf = Shelf.read(self.folder)
                self._require_free(shelf, names, force)
                replace(shelf, residuals={**shelf.residuals, **dict(zip(names, entries, strict=True))}).write()
                files += [shelf.residuals[own]["file"] for own in names if own in shelf.residuals]
        finally:
            for file in set(files) - Shelf.read(self.folder).checksums().keys():
                (self.folder / file).unlink(missing_ok=True)
        return entries

    def _entry(self, name: str, file: str) -> Document:
        path = self.folder / file
        stored = load_finetune(path)
        return {
            "name": name,
            "kind": stored.kind,
            "tensors": len(stored.names),
            "bytes": path.stat().st_size,
            "file": file,
            "sha256": checksum(path),
        }

    def _require_free(self, shelf: Shelf, names: Sequence[str], force: bool) -> None:
        problems = [
            f"Two of these residuals are called {name!r}. Add one with --name."
            for name in set(names)
            if names.count(name) > 1
        ]
        taken = [name for name in names if name in shelf.residuals and not force]
        refuse_all(
            problems
            + [
                f"{self.folder} already has {name!r}. Choose another --name, or replace it with --force."
                for name in taken
            ]
        )

    def remove(self, *names: str) -> None:
        with FileLock(self.folder / ".lock"):
            shelf = Shelf.read(self.folder)
            files = [shelf.entry(name)["file"] for name in names]
            replace(
                shelf, residuals={name: entry for name, entry in shelf.residuals.items() if name not in names}
            ).write()
            for file in files:
                (self.folder / file).unlink(missing_ok=True)

    def verify(self) -> int:
        """Check every byte against the manifest, and return the number of files checked."""
        shelf = Shelf.read(self.folder)
        owners = {entry["file"]: f" It holds {name!r}." for name, entry in shelf.residuals.items()}
        refuse_all([fault + owners.get(file, "") for file in shelf.checksums() if (fault := shelf.fault(file))])
        return len(shelf.checksums())

    def build(
        self,
        names: Sequence[str] | None = None,
        *,
        target: CheckpointLike,
        each: bool = False,
        method: str = "task_arithmetic",
        weights: Sequence[Any] = (),
        parameters: Mapping[str, Any] | None = None,
        seed: int = 0,
        scale: float = 1.0,
        align: Align = "procrustes",
        **options: Unpack[Options],
    ) -> Summary | Sequence[Summary]:
        """Teleport these residuals (None: all) and merge them; or with `each`, write one output apiece into `out`."""
        settings, shelf = Settings(**options), Shelf.read(self.folder)
        settings.only_if(settings.emit == "peft", "--emit peft", "rank", "energy")
        finite_scale(scale)
        one_of("align", align, "procrustes", "project")
        names = [names] if isinstance(names, str) else [*dict.fromkeys(shelf.residuals if names is None else names)]
        if not names:
            raise SurgeryError(f"No residual of {self.folder} was chosen. Name some, or add some first.")
        plain = method == "task_arithmetic" and not weights and not parameters
        if each and not plain:
            raise SurgeryError("--each merges nothing, so it takes no --method or merge parameters.")
        finetunes, source, model = (
            [shelf.residual(name) for name in names],
            shelf.checkpoint(),
            settings.open(target, "target"),
        )
        settings.check(source.tensors, model.tensors, *(finetune.names for finetune in finetunes))
        recipe = recipe_for(method, finetunes, weights, parameters)
        details = {"align": align, "scale": scale, **({} if each else described(recipe, seed)), **settings.recorded}
        made = record("bank build", details, {"source": source.identity, "target": model.identity})
        surgeries = plan_moves(finetunes, source, model, align, scale, made, settings, together=not each)
        stems = _file_names(names)
        surgeries = [
            replace(surgery, stem=f"{model.stem}+{stem}") for surgery, stem in zip(surgeries, stems, strict=True)
        ]
        if not each:
            surgery = surgeries[0] if plain and len(names) == 1 else merged(surgeries, recipe, seed, settings)
            return perform([replace(surgery, record=made | {"residuals": names})], settings)[0]
        is_folder = settings.emit == "peft" or (settings.emit == "checkpoint" and model.form == "folder")
        if settings.out is not None:
            outs = [Path(settings.out) / (stem + ("" if is_folder else ".safetensors")) for stem in stems]
            surgeries = [replace(surgery, out=out) for surgery, out in zip(surgeries, outs, strict=True)]
        perform(surgeries, replace(settings, dry_run=True))
        return [
            summary
            for at in range(0, len(names), _AT_ONCE)
            for summary in perform(surgeries[at : at + _AT_ONCE], settings)
        ]


def _name_for(residual: Residual) -> str:
    """Its file's name, which is what its owner knows it by; a bank's own files have theirs inside."""
    paths = residual.origin.paths
    return residual.origin.stem if paths and not re.search(r"(^|-)[0-9a-f]{12}$", paths[0].stem) else residual.name


def _within(residual: Residual, source: Checkpoint) -> Residual:
    """A tuned model without the tensors that a narrowed bank left out, which must be unchanged."""
    omitted = documents.parse(source.metadata.get("omitted", "{}"), source.label)
    everything = replace(
        source, tensors=dict.fromkeys(omitted, next(iter(source.tensors.values()))) | {**source.tensors}
    )
    outside = {name: home for name, home in match(residual.names, everything).pairs.items() if home in omitted}
    changed = [
        n
        for n, home in outside.items()
        if n not in residual.whole or omitted[home] not in ("", exact_digest(residual.whole[n]))
    ]
    if changed:
        raise SurgeryError(
            f"{residual.label} changes {some(changed)}, which this bank left out. Make a bank with a wider --include."
        )
    return replace(residual, whole={name: tensor for name, tensor in residual.whole.items() if name not in outside})


def _file_names(names: Sequence[str]) -> Sequence[str]:
    """Names that are safe and distinct on any file system. One that had to change gets a digest of the original."""
    folded = [name.casefold() for name in names]
    safe = [re.sub(r"[^\w+. -]+|^[. -]+|[. ]+$", "_", name)[:40] for name in names]
    return [
        own
        if own == name and folded.count(name.casefold()) == 1
        else f"{own}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
        for name, own in zip(names, safe, strict=True)
    ]
