"""Binds a fine-tune to its source: finds the weight of each change, turns tuned values into updates, checks the fit.

Every tensor of the fine-tune is accounted for here: it changes a weight, is new, is left out by the user, or is
named in a refusal.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from weightsurgery.delta import heads, problems
from weightsurgery.delta.additions import added_tensors, side_change, split_tables
from weightsurgery.delta.delta import Delta, WeightDelta, settle_ties
from weightsurgery.delta.entries import entries_for
from weightsurgery.delta.finetune import Change, FineTune, Reach
from weightsurgery.delta.parents import claims_of, is_parent, wrong_parents
from weightsurgery.errors import refuse_all, some
from weightsurgery.model import side_files, ties
from weightsurgery.model.matching import Matching, match
from weightsurgery.model.model import Model
from weightsurgery.model.selection import Selection
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.tensors.rearrange import Transposed, transposed
from weightsurgery.tensors.tensor import Tensor

Spellings = Callable[[str, str | None], list[str]]
"""From a name of the fine-tune's and one of the source's, all names that a glob may use for that weight."""


def bind(
    finetune: FineTune, source: Model, selection: Selection, also_called: Mapping[str, Collection[str]] | None = None
) -> Delta:
    """`also_called` has the target's names for the source's weights, which globs may use too."""
    finetune = finetune.for_source(source)
    matching = _match(finetune, source, selection)
    changes = _changes(finetune, matching, source)
    spellings = _speller(matching, also_called or {})
    chosen = {
        name: [weight.name for weight in weights_in(view) if selection.keeps(*spellings(name, weight.name))]
        for name, view in matching.views.items()
    }
    new = [name for name in changes if matching.lacks(name) and selection.keeps(*spellings(name, None))]
    kept = {name: change for name, change in changes.items() if chosen.get(name) or name in new}
    views = {name: _facing(matching.views[name], change) for name, change in kept.items() if name in matching.views}

    side = finetune.side or side_files.changes(source.files, finetune.origin.files)
    faults = wrong_parents(kept, views, finetune.label)
    faults += split_tables(changes, kept, matching)
    claims = claims_of(kept, views, finetune.label)
    faults += problems.misread_layouts(matching, views) if finetune.is_model else []
    kept, side = heads.follow_labels(kept, views, side, source.config)

    def copies(name: str, weight: str | None) -> bool:
        return bool(selection.copy) and selection.copies(*spellings(name, weight))

    def entries(own: Mapping[str, Change]) -> dict[str, WeightDelta]:
        found, misfits = entries_for(own, views, finetune, source, copies)
        faults.extend(misfit for misfit in misfits if misfit not in faults)
        return {weight: found[weight] for name in own if name in views for weight in chosen[name] if weight in found}

    structure, weights, untied = _through_ties(entries, kept, views, matching)
    added, overriding, misfits = added_tensors({name: kept[name] for name in new}, matching, finetune, copies)
    refuse_all(faults + misfits)

    for name, weight in structure.weights.items() if selection.copy else []:
        if name not in weights and selection.copies(*structure.spellings(name), *(also_called or {}).get(name, ())):
            weights[name] = WeightDelta(weight, weight, replacement=weight)  # The fine-tune left it as it was.
    left_out = {name: change for name, change in changes.items() if name not in kept}
    side = side_change(side, source, matching, left_out, adds_tensors=bool(added or untied))
    notes = (*source.notes, *finetune.origin.notes, *matching.notes, *_tie_notes(finetune, source, views, untied))
    bound = Delta(finetune, source, structure, weights, untied, added, side, source.files, overriding)
    return replace(bound, notes=notes, claims=claims, opened=(*source.opened, *finetune.origin.opened))


def _match(finetune: FineTune, source: Model, selection: Selection) -> Matching:
    ours = source.structure
    aliases = {alias: root for alias, root in finetune.untied.items() if alias not in ours.named and root in ours.named}
    ours = ours.with_ties({alias: ours.weights[ours.named[root].root] for alias, root in aliases.items()})
    theirs, exclusion = finetune.structure, Selection(exclude=selection.exclude)
    wanted = [name for name in theirs.named if exclusion.keeps(*theirs.spellings(name))]
    required = {name for name in wanted if name in finetune.changes and finetune.changes[name].values is None}
    matching = match(theirs, ours, selection.rename, wanted=wanted, required=required, is_model=finetune.is_model)
    has_updates = any(change.update for change in finetune.changes.values())
    if not matching.views and (has_updates or finetune.is_model):
        raise problems.nothing_matches(finetune.label, theirs.layout, ours)
    return matching


def _changes(finetune: FineTune, matching: Matching, source: Model) -> dict[str, Change]:
    """Under every name that the fine-tune has, and ready for the source."""
    own = finetune.changes_on(matching.views, source)
    changes = {name: own.get(name) or own[weight.root] for name, weight in matching.theirs.named.items()}
    for name, change in changes.items():
        if change.update and not change.update.streams and name in matching.views:
            changes[name] = replace(change, update=change.update.on(_facing(matching.views[name], change)))
    return changes


def _facing(view: Tensor, change: Change) -> Tensor:
    """An update of an expert's matrix may have been made where that was stored the other way round."""
    weights = weights_in(view)
    is_expert = len(view.shape) == 2 and len(weights) == 1 and "expert" in weights[0].name
    if not is_expert or change.update is None or change.update.shape != view.shape[::-1]:
        return view
    if change.update.shape == view.shape and is_parent(view, change) and not isinstance(view, Transposed):
        return view
    has_evidence = change.parent is not None or not change.update.streams or change.update.shape != view.shape
    return transposed(view) if has_evidence and is_parent(transposed(view), change) else view


def _speller(matching: Matching, also_called: Mapping[str, Collection[str]]) -> Spellings:
    theirs, ours = matching.theirs, matching.ours

    def spellings(name: str, weight: str | None) -> list[str]:
        tied = theirs.tied_names(name)
        found = [spelling for each in tied for spelling in theirs.spellings(each)]
        if weight is None:
            return [*found, *map(matching.spell, found)]
        views = (matching.views.get(each) for each in tied)
        homes = [weight, *(view.name for view in views if isinstance(view, Weight))]
        return found + [spelling for home in homes for spelling in (*ours.spellings(home), *also_called.get(home, ()))]

    return spellings


def _through_ties(
    entries: Callable[[Mapping[str, Change]], dict[str, WeightDelta]],
    changes: Mapping[str, Change],
    views: Mapping[str, Tensor],
    matching: Matching,
) -> tuple[Structure, dict[str, WeightDelta], frozenset[str]]:
    """The source's structure, the entries of its weights, and the tied names that came apart.

    A tied name that the fine-tune does not mention gets as much of a change as reaches it. One that the user left out
    stays as it is.
    """
    found, structure = entries(changes), matching.ours
    own = {
        weight.name: change
        for name, change in changes.items()
        if name in views and change.reach is not Reach.ALL
        for weight in weights_in(views[name])
        if weight.name in found and (weight.is_embedding or weight.root in structure.tie_groups)
    }
    if any(not found[name].is_empty for name in own):
        structure = ties.with_all_ties(structure)
    values = {
        name: Change(change.values)
        for name, change in changes.items()
        if change.reach is Reach.VALUES and change.values and change in own.values()
    }
    reaching = entries(values) | {name: entry for name, entry in found.items() if name not in own}
    mentioned = {weight.name for view in matching.views.values() for weight in weights_in(view)}
    for names in structure.tie_groups.values():
        if any(name in found for name in names):
            weight = structure.named[names[0]]
            unchanged = WeightDelta(weight, weight)
            shared = next((reaching[name] for name in names if name in reaching), unchanged)
            found |= {name: unchanged if name in mentioned else shared for name in names if name not in found}
    return structure, *settle_ties(found, structure)


def _tie_notes(finetune: FineTune, source: Model, views: Mapping[str, Tensor], untied: Collection[str]) -> list[str]:
    aliases = {
        name: view.tied_to
        for name, view in views.items()
        if isinstance(view, Weight) and view.tied_to and view.name not in source.tensors and view.name not in untied
    }
    if not aliases:
        return []
    return [f"Took {some(sorted(aliases))} of {finetune.label} as tied to {aliases[min(aliases)]}."]
