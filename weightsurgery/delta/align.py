"""Aligns a delta with a target: which of its weights each update goes to, and what its side files become."""

from dataclasses import replace

import numpy as np

from weightsurgery.delta import heads, problems
from weightsurgery.delta.bind import bind
from weightsurgery.delta.delta import Delta, WeightDelta, settle_ties
from weightsurgery.delta.finetune import FineTune, NewRows
from weightsurgery.delta.relayout import as_update
from weightsurgery.errors import SurgeryError, refuse_all, some
from weightsurgery.model import configs, side_files
from weightsurgery.model.configs import Files
from weightsurgery.model.families import detr
from weightsurgery.model.matching import Matching, match
from weightsurgery.model.model import Model
from weightsurgery.model.roles import is_class_head
from weightsurgery.model.selection import Selection
from weightsurgery.model.tokenizer_files import tokenizer_of
from weightsurgery.model.vocabulary import Table, Vocabulary, read_vocabulary
from weightsurgery.model.weight import Role, Weight, weights_in
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rearrange import scatter
from weightsurgery.tensors.rows import filled_rows, pick_rows, row_count, same_row_size
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Zeros, as_real

# With fewer changed weights than this, a few misfits say nothing about the architectures.
_ENOUGH_TO_JUDGE = 8


def delta_on(
    target: Model,
    finetune: FineTune,
    *,
    source: Model,
    selection: Selection = Selection(),  # noqa: B008  It is frozen.
    files: Files | None = None,
    may_be_empty: bool = False,
) -> Delta:
    """Bind a fine-tune to its source, and align it with the target. `files` stand in for the target's side files."""
    also_called = _target_names(source, target, selection) if selection.has_globs and source is not target else None
    bound = bind(finetune, source, selection, also_called)
    if bound.is_empty and not may_be_empty:
        raise SurgeryError(
            f"{finetune.label} changes none of the {'selected ' if selection.has_globs else ''}tensors of "
            f"{source.label}, so the result would equal the target. Check that the inputs are the right ones."
        )
    return align(bound, target, selection, target.files if files is None else files)


def _target_names(source: Model, target: Model, selection: Selection) -> dict[str, list[str]]:
    matching = match(source.structure, target.structure, selection.rename)
    return {
        name: [spelling for weight in weights_in(view) for spelling in matching.ours.spellings(weight.name)]
        for name, view in matching.views.items()
    }


def align(bound: Delta, target: Model, selection: Selection, files: Files) -> Delta:
    """The delta on the target's weights. All that does not fit is refused together."""
    source = bound.model
    matching = _match(bound, target, selection)
    files, moves, conflicts = _merged_side_files(bound, target, files)
    placer = _Placer(bound, target, matching, files)
    entries = placer.entries()
    added = placer.added(entries)
    if len(bound.weights) > _ENOUGH_TO_JUDGE and 2 * len(placer.problems) > len(bound.weights):
        hint = f"{source.label} and {target.label} seem to be different architectures. If so, use `ws refine`."
        placer.problems.insert(0, hint)
    refuse_all(placer.problems)

    own_heads = {name: each for name, each in entries.items() if heads.is_head(each)}
    tuned_config = bound.side.configs(source.config)[1]
    if moves:
        entries |= {name: heads.relocated(entry, moves) for name, entry in own_heads.items() if entry.update}
    if source is not target and not selection.copy:
        entries |= heads.with_shared_labels_moved(own_heads, tuned_config, source.config, target.config)
    weights, untied = settle_ties(entries, matching.ours)

    notes = [*bound.notes, *target.notes, *conflicts, *matching.notes, *_left_out(bound.finetune.origin, target)]
    if target.form == "file" and bound.side.after:
        notes.append(f"The output is one file, so the fine-tune's {some(bound.side.after)} did not travel with it.")
    labels = configs.labels_of(tuned_config) if _brings_a_head(bound) or added else {}
    aligned = Delta(bound.finetune, target, matching.ours, weights, untied, added, bound.side, files, labels=labels)
    return replace(aligned, notes=(*dict.fromkeys(notes),), claims=bound.claims, opened=(*bound.opened, *target.opened))


def _left_out(*models: Model) -> list[str]:
    listed = dict.fromkeys(f"{some(model.left, 8)} of {model.label}" for model in models if model.left)
    return [side_files.left_out("; ".join(listed))] if listed else []


def _match(bound: Delta, target: Model, selection: Selection) -> Matching:
    theirs = bound.structure
    if target is bound.model:
        return match(theirs, theirs)
    required = {name for name, entry in bound.weights.items() if entry.replacement is None} | bound.untied
    wanted = {tied for name in (*bound.weights, *bound.untied) for tied in theirs.tied_names(name)}
    if any(theirs.named[name].is_embedding for name in wanted):  # The target may tie what the source does not.
        wanted |= {name for name, weight in theirs.weights.items() if weight.is_embedding}
    ordered = [name for name in theirs.named if name in wanted]
    matching = match(theirs, target.structure, selection.rename, wanted=ordered, required=required)
    if required and all(map(matching.lacks, required)):
        raise problems.nothing_matches(bound.model.label, sorted(required), matching.ours)
    return matching


def _brings_a_head(bound: Delta) -> bool:
    replaced = (bound.structure.named[name] for name, entry in bound.weights.items() if entry.replacement)
    return any(weight.role is Role.LABELLED_HEAD for weight in replaced) or any(map(is_class_head, bound.overriding))


def _merged_side_files(bound: Delta, target: Model, files: Files) -> tuple[Files, dict[int, int], list[str]]:
    """The output's side files, the class rows that had to move to free ones, and a note for each conflict."""
    side, source = bound.side, bound.model
    before, after = side.configs(source.config)
    after, claims = detr.split_claims(before, after)
    own = configs.config_of(files, target.label)
    if _brings_a_head(bound) and before:  # Its labels come with it, whatever the target's were.
        side = side.with_configs(configs.take(before, own, configs.TASK), after)
    elif claims:
        side = side.with_configs(before, after)
    merged, conflicts = side_files.merge(side, source.files, files, target.label)
    if not claims:
        return merged, {}, conflicts
    config, moves = detr.place_claims(claims, configs.config_of(merged, "the output"))
    return configs.with_config(merged, config), moves, conflicts


class _Placer:
    """Finds each entry of a bound delta its place in the target, and collects in `problems` what does not fit."""

    def __init__(self, bound: Delta, target: Model, matching: Matching, files: Files) -> None:
        self._bound, self._target, self._matching, self._files = bound, target, matching, files
        self._source_files = {**bound.model.files, **bound.side.before}
        self._label = bound.finetune.label
        self._unplaced: dict[str, Tensor] = {}
        """Tensors that were taken whole, and that the target lacks."""
        self.problems: list[str] = []

    def entries(self) -> dict[str, WeightDelta]:
        """By the target's names. A tied name that stays as it is has an empty one."""
        bound, matching = self._bound, self._matching
        self._check_all_have_homes()
        entries, rearranged = {}, []
        placed: dict[tuple[int, str], WeightDelta] = {}
        for name, view in matching.views.items():
            own = matching.theirs.named[name]
            entry = bound.of(own)
            if not isinstance(view, Weight):
                rearranged.append((own, view, entry))
            elif entry is not None:
                key = id(entry), view.root  # The names of a tied tensor share one entry.
                if key not in placed:
                    placed[key] = self._placed(own, entry, view)
                entries[view.name] = placed[key]
            elif view.root in matching.ours.tie_groups:
                entries[view.name] = WeightDelta(own, view)
        return entries | self._rearranged(rearranged)

    def _check_all_have_homes(self) -> None:
        bound, matching, lost = self._bound, self._matching, []
        for name in dict.fromkeys([*bound.weights, *sorted(bound.untied)]):
            if name in matching.views or (name not in bound.untied and not matching.lacks(name)):
                continue
            entry = bound.weights.get(name)
            if entry and entry.replacement and not bound.structure.named[name].is_part:
                self._unplaced[name] = entry.replacement
            elif entry or (not matching.lacks(name) and not configs.says_untied(self._target.config)):
                lost.append(name)
        remedy = ", fill in a partial target with --over BASE,"
        self.problems += problems.no_counterpart(lost, self._label, matching.ours, remedy)
        self.problems += problems.misread_layouts(matching, bound.weights) if bound.model is not self._target else []

    def _placed(self, own: Weight, entry: WeightDelta, home: Weight) -> WeightDelta:
        if entry.replacement is not None:
            self._check_whole(home, entry.replacement)
            return replace(entry, target=home)
        tensor: Tensor = home
        rows = None
        if orders := self._row_orders(own, home):
            picks, rows = orders
            tensor = filled_rows(home, picks, own)
        if not self._fits(home.name, own, tensor, home):
            return entry
        new_rows = entry.new_rows and self._renumbered(entry.new_rows, home)
        classes = {configs.architecture(model.config) for model in (self._bound.model, self._target)} - {""}
        is_another_layer = len(classes) > 1 or (bool(classes) and own.name != home.name)
        update = entry.update.without_layer() if entry.update and is_another_layer else entry.update
        return replace(entry, target=tensor, update=update, rows=rows, new_rows=new_rows)

    def _fits(self, name: str, own: Weight, tensor: Tensor, home: Tensor) -> bool:
        if tensor.shape != own.shape:
            remedy = problems.NO_TOKENIZERS if own.role is Role.TOKEN_TABLE and len(tensor.shape) > 1 else ""
            source, target = self._bound.model.label, self._target.label
            self.problems.append(problems.shape_mismatch(name, own, source, tensor, target, remedy))
        elif not all(weight.is_trainable for weight in weights_in(home)):
            self.problems.append(problems.not_floats(tensor, own))
        else:
            return True
        return False

    def _row_orders(self, own: Weight, home: Weight) -> tuple[Values, Values | None] | None:
        """The target's row for each of the source's, and the reverse, where tokens or labels say that they differ."""
        source, target = self._bound.model, self._target
        if own.role is Role.TOKEN_TABLE and same_row_size(own, home):
            theirs = Table(row_count(own.shape), self._source_files, source.label)
            ours = Table(row_count(home.shape), target.files, target.label)
            picks = ours.rows_for(theirs)
            return None if picks is None else (picks, theirs.rows_for(ours))
        if own.role is not Role.LABELLED_HEAD or source is target:
            return None
        orders = heads.target_rows(own, source.config, home, target.config)
        named = detr.used_rows(source.config)
        if orders and (missing := [label for label, row in named.items() if orders[0][row] < 0]):
            self.problems.append(
                f"{self._label} changes {home.name}, but {target.label} has no label {some(map(repr, missing))}. Keep "
                f"the target's head with --exclude {home.name!r}, or take the tuned one with --copy {home.name!r}."
            )
        return orders

    def _rearranged(self, found: list[tuple[Weight, Tensor, WeightDelta | None]]) -> dict[str, WeightDelta]:
        """The entries of weights that the target holds in another layout. They are moved in that layout."""
        found = [each for each in found if each[2] is None or self._fits(each[0].name, each[0], each[1], each[1])]
        changed = [(view, entry) for _, view, entry in found if entry]
        sources = scatter((view, own) for own, view, _ in found if changed and own.shape == view.shape)
        updates = scatter((view, entry.update.unwrapped) for view, entry in changed if entry.update)
        copied = scatter(((view, each.replacement) for view, each in changed if each.replacement), lambda own: own)
        entries = {}
        for weight in (each for each in {**updates, **copied} if isinstance(each, Weight)):
            if weight in updates and weight in copied:
                self.problems.append(f"--copy takes only a part of {weight.label}. Copy all of its layers, or none.")
            elif weight in copied:
                entries[weight.name] = WeightDelta(sources[weight], weight, replacement=copied[weight])
            elif not isinstance(updates[weight], Zeros):
                entries[weight.name] = WeightDelta(sources[weight], weight, as_update(updates[weight]))
        return entries

    def _vocabularies(self) -> tuple[Vocabulary | None, Vocabulary | None]:
        """The fine-tune's and the output's."""
        tuned = tokenizer_of(self._bound.side.after) or self._source_files
        return read_vocabulary(tuned, self._label), read_vocabulary(self._files or self._source_files, "the output")

    def _renumbered(self, new: NewRows, home: Weight) -> NewRows:
        """The new rows, with their ids in the output's vocabulary. Padding stays only where nothing else is."""
        tuned, final = self._vocabularies()
        if tuned is None or final is None:
            raise SurgeryError(f"{self._label} adds rows to {home.name}. Name the source's folder, with its tokenizer.")
        if new.rows.size * row_count(home.shape) != new.ids.size * home.size:
            raise SurgeryError(f"The rows that {self._label} adds to {home.name} do not fit {self._target.label}.")
        end = max(final.size, row_count(home.shape))

        def renumber(index: int) -> int:
            if index in tuned.tokens:
                return final.ids.get(tuned.tokens[index], -1)
            return index if index >= end else -1

        ids = np.array([renumber(index) for index in new.ids.tolist()])
        return NewRows(ids[ids >= 0], pick_rows((new.rows, np.flatnonzero(ids >= 0)), like=home.shape))

    def _check_whole(self, home: Weight, tensor: Tensor) -> None:
        if home.is_part and tensor.shape != home.shape:
            self.problems.append(f"{tensor.label} is {tensor.shape}, and cannot take the place of {home.label}.")
        if home.role is Role.TOKEN_TABLE and self._files:
            tuned, final = self._vocabularies()
            if tuned and final and tuned.tokens != final.tokens:
                self.problems.append(
                    f"{home.name} cannot be taken whole from {self._label}: {self._target.label} has other tokens."
                )

    def added(self, entries: dict[str, WeightDelta]) -> dict[str, Tensor]:
        """The tensors that are new to the target too. One that overrides a weight of the target's joins `entries`."""
        bound, ours, added = self._bound, self._matching.ours, {}
        for name, tensor in {**bound.added, **self._unplaced}.items():
            stored = self._matching.spell(name)
            home = ours.layout.get(stored) or ours.layout.get(name)
            if home is None:
                added[stored] = tensor
            elif name in bound.overriding and isinstance(home, Weight):
                self._check_whole(home, tensor)
                entries[home.name] = WeightDelta(home, home, replacement=as_real(tensor))
            elif all(each.is_trainable for each in weights_in(home)) and not same_values(as_real(tensor), home):
                self.problems.append(
                    f"{self._label} and {self._target.label} each have a {stored} that {bound.model.label} lacks. Keep "
                    f"the target's with --exclude {stored!r}, or take the tuned one with --copy {stored!r}. "
                    "For a partial source, use --over."
                )
        return added
