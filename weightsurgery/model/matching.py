"""The one place that matches the weights of two models, whatever their names, ties and layouts.

In order: names; layers that one side fuses; a plain language model's tied head; and only if that leaves doubts,
what transformers would load from both sides.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from weightsurgery.model import configs, ties
from weightsurgery.model.families.transformers import loader_for
from weightsurgery.model.fusion import fused_views
from weightsurgery.model.lookalikes import lookalikes
from weightsurgery.model.names import AmbiguousPrefixError, Renames, Spelling, bare, pair_names, renamer
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.rearrange import scatter, transposed
from weightsurgery.tensors.tensor import Tensor


@dataclass(frozen=True)
class Matching:
    theirs: Structure
    ours: Structure
    """Both with the ties that came to light."""
    views: Mapping[str, Tensor]
    """For each of their names that has a counterpart: our values in their layout, as a view over our weights."""
    spell: Spelling = str
    """How we would name a tensor that only they have."""
    means: tuple[str, ...] = ()

    @property
    def reached(self) -> set[str]:
        """Our weights that they have under any name."""
        return {weight.root for view in self.views.values() for weight in weights_in(view)}

    def lacks(self, name: str) -> bool:
        """Whether one of their weights has no counterpart under any of its names."""
        return not any(tied in self.views for tied in self.theirs.tied_names(name))

    def left_over(self) -> list[Weight]:
        """Our weights that they lack."""
        reached = self.reached
        return [weight for name, weight in self.ours.weights.items() if name not in reached and weight.is_trainable]

    @property
    def notes(self) -> list[str]:
        """What it took beyond equal names."""
        for name, view in self.views.items():
            ours = weights_in(view)[0].name
            if ours != name:
                means = " and ".join(self.means) or "a prefix"
                both = f"{self.theirs.label} to {self.ours.label}"
                return [f"Matched the names of {both} through {means}, as {name} = {ours}."]
        return []


def match(
    theirs: Structure,
    ours: Structure,
    renames: Renames | None = None,
    *,
    wanted: Collection[str] | None = None,
    required: Collection[str] = (),
    is_model: bool = True,
) -> Matching:
    """Find our counterpart of each of their weights.

    `wanted` are the names that matter, by default all; of those, `required` cannot be new. Unless `is_model`, theirs
    are only what a fine-tune changed, and those that are required hold updates in place of values.
    """
    if theirs is ours:
        return Matching(theirs, ours, ours.named)
    renames = renames or {}
    wanted = theirs.named if wanted is None else wanted
    ambiguity = None
    try:
        found = _by_layout(theirs, ours, renames)
    except AmbiguousPrefixError as error:
        found, ambiguity = Matching(theirs, ours, {}), error
    if _lacks_only_the_usual_head(found):
        found = _with_tables_tied(found, required, is_model=is_model)
    if _has_doubts(found, wanted, required, is_model=is_model):
        loaded = _as_loaded(found, renames, is_model=is_model)
        if loaded is not None:
            return loaded
    if ambiguity:
        raise ambiguity
    return _with_tables_tied(found, required, is_model=is_model)


def _lacks_only_the_usual_head(found: Matching) -> bool:
    """Whether they store `lm_head` and we are a plain language model that ties it. That needs no transformers."""
    tables = [name for name, weight in found.theirs.named.items() if weight.is_embedding and name not in found.views]
    return [bare(name) for name in tables] == [ties.USUAL_HEAD] and ties.is_plain_decoder(found.ours)


def _by_layout(theirs: Structure, ours: Structure, renames: Renames) -> Matching:
    """By the weights' names; if some are left over, also by those of the fused tensors that they could make."""
    found = _by_name(theirs, ours, theirs.named, ours.named, renames)
    if len(found.views) == len(theirs.named) or not found.left_over():
        return found
    offers = [{**fused_views(side.named), **side.unstored, **side.layout, **side.named} for side in (theirs, ours)]
    fused = _by_name(theirs, ours, offers[0], offers[1], renames)
    if len(fused.views) <= len(found.views):
        return found
    return replace(fused, means=(*fused.means, "their fused layers"))


def _by_name(
    theirs: Structure,
    ours: Structure,
    their_views: Mapping[str, Tensor],
    our_views: Mapping[str, Tensor],
    renames: Renames,
) -> Matching:
    """Each side offers views over its weights, under names."""
    names = pair_names(their_views, our_views, ours.label, renames, heads_go_outside=bool(ours.config))
    pairs = [(their_views[name], our_views[home]) for name, home in names.pairs.items()]
    views = {own.name: _turned_like(own, view) for own, view in pairs if isinstance(own, Weight)}
    composite = [(own, view) for own, view in pairs if not isinstance(own, Weight) and own.shape == view.shape]
    views |= _through_composites(composite, their_views.values(), views.keys())
    return Matching(theirs, ours, views, names.spell, names.means)


def _through_composites(
    pairs: list[tuple[Tensor, Tensor]], offered: Iterable[Tensor], matched: Collection[str]
) -> dict[str, Tensor]:
    """Our values for those of their weights that matched only inside a fused tensor, or in pieces."""
    paired, taken, chosen = {own for own, _ in pairs}, set(matched), []
    # A weight with a piece that found no counterpart has none.
    taken |= {weight.name for own in offered if own not in paired and _is_piece(own) for weight in weights_in(own)}
    for own, view in pairs:
        inside = {weight.name for weight in weights_in(own)}
        if not inside & taken:
            chosen.append((own, view))
            taken |= set() if _is_piece(own) else inside
    return {own.name: view for own, view in scatter(chosen).items() if isinstance(own, Weight)}


def _is_piece(view: Tensor) -> bool:
    return view.size < sum(weight.size for weight in weights_in(view))


def _turned_like(theirs: Weight, ours: Tensor) -> Tensor:
    """An expert's matrix is (outputs, inputs) in one file, and (inputs, outputs) in another."""
    if isinstance(ours, Weight) and len(ours.shape) == 2 and ours.transposed != theirs.transposed:
        return transposed(ours)
    return ours


def _has_doubts(found: Matching, wanted: Collection[str], required: Collection[str], *, is_model: bool) -> bool:
    """Whether what is left over could be more than a new head on one side, and a dropped one on the other."""
    if not any("model_type" in side.config for side in (found.ours, found.theirs)):
        return False
    named = found.theirs.named
    lacking = [named[name] for name in wanted if name not in found.views and named[name].is_trainable]
    if any(weight.name in required or (weight.is_embedding and not _is_spare(weight, found)) for weight in lacking):
        return True
    new = [weight for weight in lacking if found.lacks(weight.name)]
    if new and (not found.views or any(lookalikes(new, list(found.ours.weights.values())))):
        return True
    return is_model and _may_store_a_tie_twice(found, wanted)


def _is_spare(weight: Weight, found: Matching) -> bool:
    """Whether it is only one more name of a weight that was matched."""
    return weight.tied_to is not None and not found.lacks(weight.name)


def _may_store_a_tie_twice(found: Matching, wanted: Collection[str]) -> bool:
    """Whether we store a tensor that they may only leave out because it is tied to one which they changed."""
    left = found.left_over()
    shapes = {weight.shape for weight in left}
    matched = [found.views[name] for name in wanted if name in found.views and found.views[name].shape in shapes]
    tables = {weight.shape for weight in left if weight.is_embedding}
    if any(view.shape in tables for view in matched) and configs.says_tied(found.theirs.config):
        return True

    def start(tensor: Tensor) -> tuple[tuple[int, ...], bytes]:
        return tensor.shape, tensor.raw(0, min(tensor.size, 64)).tobytes()

    twins = {start(view): view for view in matched}
    return bool(twins) and any(start(weight) in twins and same_values(weight, twins[start(weight)]) for weight in left)


def _as_loaded(found: Matching, renames: Renames, *, is_model: bool) -> Matching | None:
    """By the names and layouts that both sides have in memory. None if transformers cannot say, or matches fewer."""
    theirs, ours = found.theirs, found.ours
    our_loader, their_loader = loader_for(ours.config), loader_for(theirs.config) if is_model else None
    our_loader, their_loader = our_loader or their_loader or loader_for(theirs.config), their_loader or our_loader
    if our_loader is None:
        return None
    their_loader = their_loader or our_loader
    ours = ties.with_loaded_ties(ours, our_loader)
    theirs = ties.with_loaded_ties(theirs, their_loader) if is_model else theirs
    renamed = renamer(renames, theirs.layout, ours.layout)
    their_stored = {bare(renamed(name)): view for name, view in theirs.layout.items()}
    our_stored = {bare(name): view for name, view in ours.layout.items()}
    loaded = _by_name(
        theirs,
        ours,
        {**theirs.unstored, **their_loader.load(their_stored, on_disk=theirs.on_disk).tensors},
        {**ours.unstored, **our_loader.load(our_stored, on_disk=ours.on_disk).tensors},
        {},
    )
    try:
        plain = _by_layout(theirs, ours, renames)
    except AmbiguousPrefixError:
        plain = Matching(theirs, ours, {}, renamed)
    if len(loaded.views) < len(plain.views):
        return plain
    if not loaded.views:
        return None
    return replace(loaded, spell=plain.spell if plain.views else renamed, means=(*found.means, "transformers' renames"))


def _with_tables_tied(found: Matching, required: Collection[str], *, is_model: bool) -> Matching:
    """Match the token tables that one side stores under a name which the other only ties to its embedding."""
    theirs, ours, views = found.theirs, found.ours, dict(found.views)
    for name, table in theirs.named.items():
        if name in views or not table.is_embedding or found.spell(name) in ours.named:
            continue
        twins = [views[tied] for tied in theirs.tied_names(name) if tied in views]
        if twins and not configs.says_untied(ours.config):
            embedding: Tensor | None = twins[0]
        else:
            is_taken = any(isinstance(view, Weight) and view.is_embedding for view in views.values())
            embedding = ties.tied_table(table, ours, has_values=is_model or name not in required, is_taken=is_taken)
        if embedding is not None:
            ours = ours.with_ties({found.spell(name): embedding})
            views[name] = ours.named[found.spell(name)]
    found = replace(found, ours=ours, views=views)
    left = found.left_over()
    if not is_model or not all(weight.is_embedding for weight in left):
        return found
    for table in left:
        embedding = ties.tied_table(table, theirs, has_values=True, is_taken=True)
        if embedding is not None and table.name not in theirs.named:
            theirs = theirs.with_ties({table.name: embedding})
            views[table.name] = table
    return replace(found, theirs=theirs, views=views)
