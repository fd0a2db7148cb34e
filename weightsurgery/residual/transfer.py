"""Lines a residual up with a target: which of its tensors each update goes to, and what else comes along."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from weightsurgery.checkpoint import compare, sidefiles, ties
from weightsurgery.checkpoint.model import Checkpoint, Files, is_weight
from weightsurgery.checkpoint.names import homeless, match
from weightsurgery.checkpoint.pairing import in_style_of, nothing_matches, pair, shape_mismatch
from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.selection import Selection
from weightsurgery.checkpoint.tensor import Tensor, is_matrix
from weightsurgery.checkpoint.views import Rows, Updated, filled_rows, row_count
from weightsurgery.checkpoint.vocabulary import Table, read_vocabulary
from weightsurgery.errors import SurgeryError, refuse_all, some
from weightsurgery.residual.bind import NO_TOKENIZERS, bind, not_floats
from weightsurgery.residual.class_rows import claimed_rows, is_class_head, place_claims, relocate
from weightsurgery.residual.model import NewRows, Residual
from weightsurgery.residual.updates import Band, LowRank, Update, same_update

# A fine-tune may move far from its source, but never to where a separately trained model lies.
_DESCENDED = 0.1


@dataclass(frozen=True)
class Site:
    """One update, between its source's tensor and its target's. All three have the source's order of rows."""

    update: Update
    source: Tensor
    target: Tensor
    rows: Values | None = None
    """The source's row for each of the target's, where their vocabularies differ."""

    def reorder(self, update: Tensor) -> Tensor:
        """An update in the target's order of rows."""
        return update if self.rows is None else Rows((update, self.rows))


@dataclass(frozen=True)
class Baggage:
    """All that a fine-tune brings to a target besides updates, in the target's names."""

    files: Files
    """The output's side files."""
    whole: Mapping[str, Tensor] = field(default_factory=dict)
    new_rows: Mapping[str, NewRows] = field(default_factory=dict)
    """With ids in the output's vocabulary."""
    untied: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Transfer:
    residual: Residual
    sites: Mapping[str, Site]
    """By the target's names."""
    baggage: Baggage


def line_up(
    residual: Residual,
    *,
    source: Checkpoint,
    target: Checkpoint,
    selection: Selection,
    files: Files | None = None,
    may_be_empty: bool = False,
) -> Transfer:
    """Check that the residual fits both models, and place it. `files` stand in for the target's side files."""
    source = source if source is target else in_style_of(source, target)
    globbed = selection.include or selection.exclude or selection.copy
    residual = bind(residual, source, selection, match(source.tensors, target).pairs if globbed else None)
    if not residual.names and not may_be_empty:
        raise SurgeryError(
            f"{residual.label} changes none of the {'selected ' if globbed else ''}tensors of {source.label}, so the "
            "result would equal the target. Check that the inputs are the right ones."
        )
    assert residual.side is not None
    side, claims = claimed_rows(residual.side)
    files, conflicts = sidefiles.merge(side, source.files, target.files if files is None else files, target.label)
    files, moves = place_claims(claims, files)
    placer = _Placer(residual, source, target, selection, files)
    sites, new_rows, untied = placer.updates(moves)
    whole = placer.whole()
    if 2 * len(placer.problems) > len(sites) > 8 and source is not target:
        placer.problems.insert(
            0, f"{source.label} and {target.label} seem to be different architectures. If so, use `ws refine`."
        )
    refuse_all(placer.problems)
    notes = [*residual.notes, *conflicts]
    if placer.pairing.how:
        notes.append(f"Matched the names of {source.label} to {target.label} through {placer.pairing.how}.")
    if twice := [home for homes in placer.pairing.pairs.values() for home in homes[1:]]:
        notes.append(f"Changed {some(twice)} too, as tied to a tensor that the fine-tune changed.")
    if target.form == "file" and residual.side.after:
        notes.append(f"The output is one file, so the fine-tune's {some(residual.side.after)} did not travel with it.")
    return Transfer(residual, sites, Baggage(files, whole, new_rows, untied, tuple(notes)))


class _Placer:
    """Finds each part of a bound residual its place in the target, and collects what does not fit."""

    def __init__(
        self, residual: Residual, source: Checkpoint, target: Checkpoint, selection: Selection, files: Files
    ) -> None:
        assert residual.side is not None
        self.residual, self.target, self.files = residual, target, files
        aliases = {alias: source.tensors[stored] for alias, stored in residual.untied.items()}
        self.source = replace(source, tensors={**residual.whole, **source.tensors, **aliases})
        self.source_files = {**source.files, **residual.side.before}
        self.tuned_files = sidefiles.tokenizer_of(residual.side.after) or self.source_files
        needed = list(dict.fromkeys([*residual.updates, *residual.new_rows]))
        self.pairing = pair(self.source, target, selection.rename, needed=needed)
        if needed and not self.pairing.pairs:
            raise nothing_matches(source.label, needed, target)
        lost = [name for name in needed if name not in self.pairing.pairs]
        self.problems = homeless(lost, residual.label, target, ", fill in a partial target with --over BASE,")
        # An alias comes after the name that it is tied to, to see whether their updates agree.
        ordered = sorted(needed, key=self.pairing.tied.__contains__)
        self.found = [(name, home) for name in ordered for home in self.pairing.pairs.get(name, ())]

    def updates(self, moves: Mapping[int, int]) -> tuple[dict[str, Site], dict[str, NewRows], dict[str, str]]:
        sites: dict[str, Site] = {}
        new_rows, untied = {}, {}
        for name, stored in self.found:
            update, home = self.residual.updates.get(name), stored
            differs = stored in sites and not same_update(update, sites[stored].update)
            if name in self.pairing.tied and (differs or name in self.residual.untied):
                home = self.pairing.spell(name)
                untied[home] = stored
            original, (tensor, rows) = self.source.tensors[name], self._fitted(name, stored)
            if update is not None:
                relocates = moves and is_class_head(name) and tensor.shape == original.shape
                sites.setdefault(
                    home,
                    Site(relocate(update, original, tensor, moves) if relocates else update, original, tensor, rows),
                )
            if name in self.residual.new_rows:
                new_rows[home] = self._renumbered(name, self.target.tensors[stored])
        return sites, new_rows, untied

    def _fitted(self, name: str, home: str) -> tuple[Tensor, Values | None]:
        """The target's tensor with the source's order of rows, and the way back."""
        source, target = self.source, self.target
        original, tensor, rows = source.tensors[name], target.tensors[home], None
        table = ties.is_token_table(name, original, source.config)
        if table and row_count(tensor.shape) * original.size == row_count(original.shape) * tensor.size:
            theirs = Table(row_count(original.shape), self.source_files, source.label)
            ours = Table(row_count(tensor.shape), target.files, target.label)
            if (picks := ours.rows_for(theirs)) is not None:
                tensor, rows = filled_rows(tensor, picks, original), theirs.rows_for(ours)
        if tensor.shape != original.shape:
            remedy = NO_TOKENIZERS if table and len(tensor.shape) > 1 else ""
            self.problems.append(shape_mismatch(home, original, source.label, tensor, target.label, remedy))
        elif not is_weight(home, tensor):
            self.problems.append(not_floats(tensor, original))
        return tensor, rows

    def _renumbered(self, name: str, target: Tensor) -> NewRows:
        """The new rows, with their ids in the output's vocabulary. Padding stays only where nothing else is."""
        new, label = self.residual.new_rows[name], self.residual.label
        tuned, final = (
            read_vocabulary(self.tuned_files, label),
            read_vocabulary(self.files or self.source_files, "the output"),
        )
        if tuned is None or final is None:
            raise SurgeryError(f"{label} adds rows to {name}. Name the source's folder, with its tokenizer.")
        if new.rows.size * row_count(target.shape) != new.ids.size * target.size:
            raise SurgeryError(f"The rows that {label} adds to {name} do not fit {target.label}.")
        end = max(final.size, row_count(target.shape))
        ids = np.array(
            [
                final.ids.get(tuned.tokens[i], -1) if i in tuned.tokens else i if i >= end else -1
                for i in new.ids.tolist()
            ]
        )
        return NewRows(ids[ids >= 0], Rows((new.rows, np.flatnonzero(ids >= 0)), like=target.shape))

    def whole(self) -> dict[str, Tensor]:
        residual, target, placed = self.residual, self.target, {}
        for name, tensor in residual.whole.items():
            home = self.pairing.pairs[name][0] if name in self.pairing.pairs else self.pairing.spell(name)
            if home in target.tensors and name not in residual.replaced:
                if is_weight(home, tensor) and not compare.same_values(tensor, target.tensors[home]):
                    self.problems.append(
                        f"{residual.label} and {target.label} each have a {home} that {self.source.label} lacks. Keep "
                        f"the target's with --exclude {home!r}, or take the tuned one with --copy {home!r}. "
                        "For a partial source, use --over."
                    )
                continue
            placed[home] = tensor
            if ties.is_token_table(home, target.tensors.get(home, tensor), target.config):
                tuned, final = (
                    read_vocabulary(self.tuned_files, residual.label),
                    read_vocabulary(self.files, "the output"),
                )
                if tuned and final and tuned.tokens != final.tokens:
                    self.problems.append(
                        f"{home} cannot be taken whole from {residual.label}: {target.label} has other tokens."
                    )
        return placed


def require_related(transfer: Transfer, source: Checkpoint, target: Checkpoint) -> None:
    """Refuse models that were trained apart: between them no weight-only method carries a fine-tune.

    Only the layers that the residual touches vote, since a shared frozen backbone proves nothing.
    """
    sites = [site for site in transfer.sites.values() if is_matrix(site.source.shape)]
    pairs = [(site.source, site.target) for site in sites]
    if not pairs:
        shared = ((source.tensors[a], target.tensors[b]) for a, b in match(source.tensors, target).pairs.items())
        pairs = [(a, b) for a, b in shared if a.shape == b.shape and is_matrix(a.shape) and is_weight("", a)]
    tuned = [(Updated(s.source, s.update), s.source) for s in sites if not isinstance(s.update, Band | LowRank)]
    cosine = compare.median_cosine(pairs)
    if cosine is not None and cosine < compare.RELATED:
        raise SurgeryError(
            f"{source.label} and {target.label} are unrelated: the median cosine of their matching layers is "
            f"{cosine:.3f}, and related models are near 1. Arithmetic cannot move a fine-tune between separately "
            "trained models. Use `ws refine`, which needs a few unlabelled samples, or pass --allow-unrelated."
        )
    cosine = compare.median_cosine(tuned)
    if cosine is not None and cosine < _DESCENDED:
        raise SurgeryError(
            f"{transfer.residual.label} is unrelated to {source.label} (median cosine {cosine:.3f}), so it is not its "
            "fine-tune. Name the model that it was trained from, or pass --allow-unrelated."
        )
