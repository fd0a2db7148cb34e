"""A bank holds many residuals of one source, and builds models from them for any target."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from filelock import FileLock

from weightsurgery import documents
from weightsurgery.delta.finetune import FineTune, TunedModel
from weightsurgery.delta.transport import ALIGNMENTS
from weightsurgery.documents import Document
from weightsurgery.engine.ranks import joins_ranks
from weightsurgery.engine.staging import Destination
from weightsurgery.engine.staging_area import is_vacant
from weightsurgery.errors import SurgeryError, refuse_all, some
from weightsurgery.formats.bank import SIDE, SOURCE, BankManifest, checksum
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.destination import user_path
from weightsurgery.formats.registry import FineTuneLike, load_finetune, open_model
from weightsurgery.formats.safetensors.writer import write_file
from weightsurgery.model.model import Model
from weightsurgery.model.names import pair_names
from weightsurgery.model.record import record
from weightsurgery.model.roles import is_trainable
from weightsurgery.model.selection import Selection
from weightsurgery.model.side_files import without_paths
from weightsurgery.model.weight import weights_in
from weightsurgery.ops.merge.plan import LONGEST_STEM, plan_merge
from weightsurgery.ops.merge.recipe import recipe_for
from weightsurgery.ops.move import Align
from weightsurgery.ops.moving import deltas_on, open_input, plan_move
from weightsurgery.ops.perform import perform, require_effect
from weightsurgery.ops.summary import Summary
from weightsurgery.options import BankAddOptions, Globs, Options, PathLike, checked, finite_scale, one_of, recorded
from weightsurgery.tensors.compare import exact_digest
from weightsurgery.tensors.tensor import MemoryTensor, Tensor
from weightsurgery.tensors.views import as_real

_AT_ONCE = 64
_SUM = "task_arithmetic"


class Bank:
    """Changes take a lock, and write a residual's file before the manifest that names it. Reading needs no lock."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = user_path(folder)
        BankManifest.read(self.folder)

    @classmethod
    def init(
        cls,
        folder: PathLike,
        *,
        base: ModelLike,
        include: Globs = (),
        exclude: Globs = (),
        over: ModelLike | None = None,
    ) -> "Bank":
        """Make a bank with its own copy of the source, or of the tensors that its residuals will touch."""
        path, selection = user_path(folder), Selection(include=include, exclude=exclude)
        if path.exists() and not (path.is_dir() and is_vacant(path)):
            raise SurgeryError(f"{path} already exists. A bank starts in a new or empty folder.")
        source = open_model(base, "base", over=over)
        selection.check(source.structure.all_names)
        kept = {name: source.tensors[name] for name in _chosen(source, selection)}
        if not kept:
            raise SurgeryError("--include and --exclude leave no tensor for the bank.")
        omitted = {name: _digest(name, tensor) for name, tensor in source.tensors.items() if name not in kept}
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
            BankManifest(draft, {**source.identity, "tensors": len(kept), "files": sums}, {}).write()
        return cls(path)

    def list(self) -> Document:
        manifest = BankManifest.read(self.folder)
        return {"source": manifest.source, "residuals": [*manifest.residuals.values()]}

    def show(self, name: str) -> Document:
        """A residual's entry, with how it was made and the tensors that it changes."""
        manifest = BankManifest.read(self.folder)
        residual = manifest.residual(name)
        return manifest.entry(name) | {"record": residual.record, "tensor_names": list(residual.changes)}

    def add(
        self,
        residuals: FineTuneLike | Sequence[FineTuneLike],
        *,
        name: str | None = None,
        force: bool = False,
        **options: Unpack[BankAddOptions],
    ) -> Sequence[Document]:
        """Check residuals, adapters or tuned models against the source and store them, all or none."""
        given = checked(options, BankAddOptions, "bank add", emit="residual")
        if isinstance(residuals, str | os.PathLike | FineTune | Model | Mapping):
            residuals = [residuals]
        if name is not None and (len(residuals) != 1 or not name.strip()):
            raise SurgeryError("--name needs some text, and names one residual. Add them one at a time.")
        source = BankManifest.read(self.folder).source_model()
        finetunes = [_within(load_finetune(each, "residual"), source) for each in residuals]
        names = [name or _name_for(each) for each in finetunes]
        self._require_free(BankManifest.read(self.folder), names, force)
        made, plans = record("bank add", {}, {"source": source.identity}), []
        for own, delta in zip(names, deltas_on(source, finetunes, source, given, must_be_related=False), strict=True):
            stem = "-".join([*re.findall("[a-z0-9]+", own.lower()[:40]), uuid.uuid4().hex[:12]])
            plan = plan_move(delta, source, delta.finetune.record or made)
            plans.append(replace(plan, name=own, stem=stem, precious=True))
        files = [f"residuals/{plan.stem}.safetensors" for plan in plans]
        (self.folder / "residuals").mkdir(exist_ok=True)
        try:
            for start in range(0, len(plans), _AT_ONCE):
                perform(plans[start : start + _AT_ONCE], given, self.folder / "residuals")
            entries = [self._entry(own, file) for own, file in zip(names, files, strict=True)]
            with FileLock(self.folder / ".lock"):
                manifest = BankManifest.read(self.folder)
                self._require_free(manifest, names, force)
                replace(manifest, residuals={**manifest.residuals, **dict(zip(names, entries, strict=True))}).write()
                files += [manifest.residuals[own]["file"] for own in names if own in manifest.residuals]
        finally:
            for file in set(files) - BankManifest.read(self.folder).checksums().keys():
                (self.folder / file).unlink(missing_ok=True)
        return entries

    def _entry(self, name: str, file: str) -> Document:
        path = self.folder / file
        stored = load_finetune(path)
        return {
            "name": name,
            "kind": stored.kind,
            "tensors": len(stored.changes),
            "bytes": path.stat().st_size,
            "file": file,
            "sha256": checksum(path),
        }

    def _require_free(self, manifest: BankManifest, names: Sequence[str], force: bool) -> None:
        problems = [
            f"Two of these residuals are called {name!r}. Add one with --name."
            for name in set(names)
            if names.count(name) > 1
        ]
        taken = [name for name in names if name in manifest.residuals and not force]
        refuse_all(
            problems
            + [
                f"{self.folder} already has {name!r}. Choose another --name, or replace it with --force."
                for name in taken
            ]
        )

    def remove(self, *names: str) -> None:
        with FileLock(self.folder / ".lock"):
            manifest = BankManifest.read(self.folder)
            files = [manifest.entry(name)["file"] for name in names]
            replace(
                manifest, residuals={name: entry for name, entry in manifest.residuals.items() if name not in names}
            ).write()
            for file in files:
                (self.folder / file).unlink(missing_ok=True)

    def verify(self) -> int:
        """Check every byte against the manifest, and return the number of files checked."""
        manifest = BankManifest.read(self.folder)
        owners = {entry["file"]: f" It holds {name!r}." for name, entry in manifest.residuals.items()}
        refuse_all([fault + owners.get(file, "") for file in manifest.checksums() if (fault := manifest.fault(file))])
        return len(manifest.checksums())

    @joins_ranks
    def build(
        self,
        names: Sequence[str] | None = None,
        *,
        target: ModelLike,
        each: bool = False,
        method: str = _SUM,
        weights: Sequence[Any] = (),
        parameters: Mapping[str, Any] | None = None,
        seed: int = 0,
        scale: float = 1.0,
        align: Align = "procrustes",
        **options: Unpack[Options],
    ) -> Summary | Sequence[Summary]:
        """Teleport these residuals (None: all) and merge them; or with `each`, write one output apiece into `out`."""
        options, manifest = checked(options, Options, "bank build", emit="checkpoint"), BankManifest.read(self.folder)
        require_effect(options)
        finite_scale(scale)
        one_of("align", align, *ALIGNMENTS)
        names = [names] if isinstance(names, str) else [*dict.fromkeys(manifest.residuals if names is None else names)]
        if not names:
            raise SurgeryError(f"No residual of {self.folder} was chosen. Name some, or add some first.")
        only_sums = method == _SUM and not weights and not parameters
        if each and not only_sums:
            raise SurgeryError("--each merges nothing, so it takes no --method or merge parameters.")
        finetunes = [manifest.residual(name) for name in names]
        source, model = manifest.source_model(), open_input(target, "target", options)
        recipe = recipe_for(method, finetunes, weights, parameters)
        details = {"align": align, "scale": scale, **({} if each else recipe.described(seed)), **recorded(options)}
        made = record("bank build", details, {"source": source.identity, "target": model.identity})
        deltas, stems = deltas_on(model, finetunes, source, options, together=not each), _file_names(names)
        if not each:
            made |= {"residuals": names}
            if only_sums and len(names) == 1:
                plan = plan_move(deltas[0], source, made, ALIGNMENTS[align], scale)
            else:
                plan = plan_merge(deltas, recipe, made, seed, Selection.of(options), ALIGNMENTS[align], scale)
            stem = "+".join([model.stem, *stems])[:LONGEST_STEM]
            return perform([replace(plan, stem=stem, inputs=(*source.paths, *plan.inputs))], options)[0]

        folder = options.pop("out", None)
        plans = [
            replace(plan_move(delta, source, made, ALIGNMENTS[align], scale), stem=stem)
            for delta, stem in zip(deltas, stems if folder else (f"{model.stem}+{own}" for own in stems), strict=True)
        ]
        perform(plans, {**options, "dry_run": True}, folder)  # Whatever is refused, is so before anything is written.
        batches = (plans[start : start + _AT_ONCE] for start in range(0, len(plans), _AT_ONCE))
        return [summary for batch in batches for summary in perform(batch, options, folder)]


def _chosen(source: Model, selection: Selection) -> Iterator[str]:
    """The stored tensors that hold a selected weight."""
    for name, view in source.structure.layout.items():
        if any(selection.keeps(name, weight.name) for weight in weights_in(view)):
            yield name


def _digest(name: str, tensor: Tensor) -> str:
    return exact_digest(as_real(tensor)) if is_trainable(name, tensor) else ""


def _name_for(finetune: FineTune) -> str:
    """Its file's name, which is what its owner knows it by; a bank's own files have theirs inside."""
    paths = finetune.origin.paths
    is_of_a_bank = paths and re.search(r"(^|-)[0-9a-f]{12}$", paths[0].stem)
    return finetune.origin.stem if paths and not is_of_a_bank else finetune.name


def _within(finetune: FineTune, source: Model) -> FineTune:
    """A fine-tune without the tensors that a narrowed bank left out, which it must not have changed."""
    omitted = documents.parse(source.metadata.get("omitted", "{}"), source.label)
    if not omitted:
        return finetune
    origin = finetune.origin
    values = origin.tensors if finetune.is_model else {name: each.values for name, each in finetune.changes.items()}
    homes = pair_names(values, dict.fromkeys([*omitted, *source.tensors]), source.label, {}).pairs
    digests = {name: omitted[home] for name, home in homes.items() if home in omitted}

    def is_unchanged(name: str) -> bool:
        tensor = values[name]
        has_update = not finetune.is_model and finetune.changes[name].update
        return tensor is not None and not has_update and digests[name] in ("", exact_digest(as_real(tensor)))

    if changed := [name for name in digests if not is_unchanged(name)]:
        raise SurgeryError(
            f"{finetune.label} changes {some(changed)}, which this bank left out. Make a bank with a wider --include."
        )
    if finetune.is_model:
        inside = {name: tensor for name, tensor in origin.tensors.items() if name not in digests}
        return TunedModel.of(replace(origin, tensors=inside), finetune.name)
    return replace(finetune, changes={name: each for name, each in finetune.changes.items() if name not in digests})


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
