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
from weightsurgery.checkpoint.views import Difference, Rows, row_count
from weightsurgery.checkpoint.vocabulary import Table, read_vocabulary
from weightsurgery.errors import SurgeryError, refuse_all, some
from weightsurgery.residual.bind import NO_TOKENIZERS, bind
from weightsurgery.residual.class_rows import claimed_rows, is_class_head, place_claims, relocate
from weightsurgery.residual.model import NewRows, Residual
from weightsurgery.residual.updates import Update, same_update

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
    files, conflicts = sidefiles.merge(side, target.files if files is None else files, target.label)
    files, moves = place_claims(claims, files)
    aliases = {alias: source.tensors[stored] for alias, stored in residual.untied.items()}
    full = replace(source, tensors={**residual.whole, **source.tensors, **aliases}, aliases={**source.aliases})
    needed = list(dict.fromkeys([*residual.updates, *residual.new_rows]))
    pairing = pair(full, target, selection.rename, needed=needed)
    if needed and not pairing.pairs:
        raise nothing_matches(source.label, needed, target)
    lost = [name for name in needed if name not in pairing.pairs]
    problems = homeless(lost, residual.label, target, ", fill in a partial target with --over BASE,")
    notes = [*residual.notes, *conflicts]
    notes += [f"Matched the names of {source.label} to {target.label} through {pairing.how}."] if pairing.how else []

    sites: dict[str, Site] = {}
    new_rows, untied = {}, {}
    source_files = {**source.files, **residual.side.before}
    for name in sorted((name for name in needed if name not in lost), key=lambda name: name in pairing.tied):
        original, update = full.tensors[name], residual.updates.get(name)
        for home in pairing.pairs[name]:
            tensor, rows = target.tensors[home], None
            table = ties.is_token_table(name, original, source.config)
            taken = home in sites and not same_update(update, sites[home].update)
            if name in pairing.tied and (taken or name in aliases):
                untied[pairing.spell(name)], home = home, pairing.spell(name)
            if table and row_count(tensor.shape) * original.size == row_count(original.shape) * tensor.size:
                tensor, rows = _in_source_order(original, Table(0, source_files, source.label), tensor, target)
            if tensor.shape != original.shape:
                remedy = NO_TOKENIZERS if table and len(tensor.shape) > 1 else ""
                problems.append(shape_mismatch(home, original, source.label, tensor, target.label, remedy))
            elif not is_weight(home, tensor):
                problems.append(
                    f"{tensor.label} holds integers, but {original.label} holds floats. It may be quantized."
                )
            elif update is not None:
                moved = relocate(update, original, tensor, moves) if moves and is_class_head(name) else update
                sites.setdefault(home, Site(moved, original, tensor, rows))
            if name in residual.new_rows:
                new_rows[home] = _renumbered(
                    residual, name, source_files, files or source_files, target.tensors[untied.get(home, home)]
                )
    if twice := [home for name in needed for home in pairing.pairs.get(name, [])[1:]]:
        notes.append(f"Changed {some(twice)} too, as tied to a tensor that the fine-tune changed.")

    whole = {}
    for name, tensor in residual.whole.items():
        home = pairing.pairs[name][0] if name in pairing.pairs else pairing.spell(name)
        if home not in target.tensors or name in residual.replaced:
            whole[home] = tensor
        elif is_weight(home, tensor) and not compare.same_values(tensor, target.tensors[home]):
            problems.append(
                f"{residual.label} and {target.label} each have a {home} that {source.label} lacks. Keep the target's "
                f"with --exclude {home!r}, or take the tuned one with --copy {home!r}. "
                "For a partial source, use --over."
            )
    if 2 * len(problems) > len(needed) > 8 and source is not target:
        problems.insert(
            0, f"{source.label} and {target.label} seem to be different architectures. If so, use `ws refine`."
        )
    refuse_all(problems)
    if target.form == "file" and residual.side.after:
        notes.append(f"The output is one file, so the fine-tune's {some(residual.side.after)} did not travel with it.")
    return Transfer(residual, sites, Baggage(files, whole, new_rows, untied, tuple(notes)))


def _in_source_order(
    original: Tensor, theirs: Table, tensor: Tensor, target: Checkpoint
) -> tuple[Tensor, Values | None]:
    """The target's table with the source's rows, which stand in for tokens that it lacks; and the way back."""
    theirs, ours = (
        replace(theirs, rows=row_count(original.shape)),
        Table(row_count(tensor.shape), target.files, target.label),
    )
    rows = ours.rows_for(theirs)
    if rows is None:
        return tensor, None
    return Rows((tensor, rows), (original, np.where(rows < 0, np.arange(rows.size), -1))), theirs.rows_for(ours)


def _renumbered(residual: Residual, name: str, source_files: Files, files: Files, target: Tensor) -> NewRows:
    """The new rows, with their ids in the output's vocabulary. Padding stays only where nothing else is."""
    assert residual.side is not None
    new = residual.new_rows[name]
    tuned = read_vocabulary(sidefiles.tokenizer_of(residual.side.after) or source_files, residual.label)
    final = read_vocabulary(files, "the output")
    if tuned is None or final is None:
        raise SurgeryError(f"{residual.label} adds rows to {name}. Name the source's folder, with its tokenizer.")
    if new.rows.size * row_count(target.shape) != new.ids.size * target.size:
        raise SurgeryError(f"The rows that {residual.label} adds to {name} do not fit {target.label}.")
    end = max(final.size, row_count(target.shape))
    ids = np.array(
        [final.ids.get(tuned.tokens[i], -1) if i in tuned.tokens else i if i >= end else -1 for i in new.ids.tolist()]
    )
    return NewRows(ids[ids >= 0], Rows((new.rows, np.flatnonzero(ids >= 0)), like=target.shape))


def require_related(transfer: Transfer, source: Checkpoint, target: Checkpoint) -> None:
    """Refuse models that were trained apart: between them no weight-only method carries a fine-tune.

    Only the layers that the residual touches vote, since a shared frozen backbone proves nothing.
    """
    sites = [site for site in transfer.sites.values() if is_matrix(site.source.shape)]
    pairs = [(site.source, site.target) for site in sites]
    if not pairs:
        shared = ((source.tensors[a], target.tensors[b]) for a, b in match(source.tensors, target).pairs.items())
        pairs = [(a, b) for a, b in shared if a.shape == b.shape and is_matrix(a.shape) and is_weight("", a)]
    tuned = [(site.update.parts[0], site.source) for site in sites if isinstance(site.update, Difference)]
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
