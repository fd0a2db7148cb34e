"""What a fine-tune brings besides updates: new tensors, and changes to the side files that describe them."""

from collections.abc import Callable, Collection, Mapping

from weightsurgery.delta import problems
from weightsurgery.delta.finetune import Change, FineTune
from weightsurgery.errors import some
from weightsurgery.model import config_merge, configs
from weightsurgery.model.families import detr
from weightsurgery.model.loaded_files import WEIGHT_SUFFIXES
from weightsurgery.model.lookalikes import lookalikes
from weightsurgery.model.matching import Matching
from weightsurgery.model.model import Model
from weightsurgery.model.names import part_of
from weightsurgery.model.roles import is_class_head
from weightsurgery.model.side_files import SideChange
from weightsurgery.model.structure import as_stored
from weightsurgery.model.weight import Role, Weight, weights_in
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import as_real


def added_tensors(
    changes: Mapping[str, Change], matching: Matching, finetune: FineTune, copies: Callable[[str, None], bool]
) -> tuple[dict[str, Tensor], frozenset[str], list[str]]:
    """From the changes that have no counterpart: the tensors to add, those that override a target's, and problems."""
    theirs = matching.theirs
    updates = [name for name, change in changes.items() if change.values is None]
    faults = problems.no_counterpart(updates, finetune.label, matching.ours, ", fill in with --over,")
    declared = {name for name, change in changes.items() if change.replaces or copies(name, None)}
    new = {name: theirs.named[name] for name in changes if name not in updates}
    was_judged_before = not finetune.is_model and finetune.side is not None  # A residual says what is new.
    if not was_judged_before:
        faults += _only_seem_new([each for name, each in new.items() if name not in declared], matching)

    # A counter or mask comes along only with a new module of its own.
    modules = {_module(name) for name, weight in new.items() if weight.is_trainable}
    added, overriding = {}, set()
    for stored, view in theirs.layout.items() if new else []:
        inside = [weight.name for weight in weights_in(view)]
        lacking = [name for name in inside if name in new and (_module(name) in modules or name in declared)]
        if lacking == inside:
            added[matching.spell(stored)] = as_stored(view, lambda each: as_real(changes[each.name].tuned(each)))
            overriding |= {matching.spell(stored)} if declared.issuperset(inside) else set()
        elif lacking:
            faults += problems.no_counterpart(lacking, finetune.label, matching.ours)
    return added, frozenset(overriding), faults


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _only_seem_new(new: list[Weight], matching: Matching) -> list[str]:
    """Adding such a tensor would leave its real counterpart untuned, or make the output a mixture of two models."""
    theirs, ours = matching.theirs, matching.ours
    # A file of further weights is loaded by its name, so it cannot stand for anything else.
    new = [weight for weight in new if weight.is_trainable and not part_of(weight.name).endswith(WEIGHT_SUFFIXES)]
    if not new:
        return []
    found = {own.name: mine for own, mine in reversed(list(lookalikes(new, matching.left_over())))}
    faults = [
        f"{name} of {theirs.label} has no counterpart by name, but seems to be {mine.name} of {ours.label}. "
        "Match them with --rename OLD=NEW, or install transformers, which knows its models' renames. "
        f"If it is a new tensor, say so with --copy {name!r}."
        for name, mine in found.items()
    ]
    kinds = [side.config.get("model_type") for side in (theirs, ours)]
    if not faults and all(kinds) and kinds[0] != kinds[1] and matching.notes:
        faults.append(
            f"{theirs.label} is a {kinds[0]} model and {ours.label} a {kinds[1]} model, which has no place for "
            f"{some(weight.name for weight in new)}. Leave these out with --exclude, or add them anyway with --copy."
        )
    return faults


def side_change(
    side: SideChange, source: Model, matching: Matching, left_out: Mapping[str, Change], *, adds_tensors: bool
) -> SideChange:
    """The fine-tune's changes to the side files, less those that would not be true of the output's tensors.

    Labels must not travel without their head, nor new tokens without their rows, nor a class without its layers.
    """
    if any(_resizes_a_table(change, matching.views.get(name)) for name, change in left_out.items()):
        side = side.without_tokens()
    if configs.CONFIG not in side.after:
        return side
    before, after = side.configs(source.config)
    if not adds_tensors or matching.notes:
        after = config_merge.of_kind(after, before)
    if not adds_tensors and "architectures" in before:
        after = configs.take(after, before, ("architectures",))
    count = len(configs.labels_of(after))
    if any(is_class_head(name) or (count and _has_rows(change, count)) for name, change in left_out.items()):
        after = configs.take(after, before, (*configs.TASK, "architectures", detr.CLAIMED))
    return side.with_configs(before if configs.CONFIG in side.before else {}, after)


def split_tables(changes: Mapping[str, Change], kept: Collection[str], matching: Matching) -> list[str]:
    """A problem if the user's globs give new tokens their rows in one table, and not in another."""
    resized = [name for name, change in changes.items() if _resizes_a_table(change, matching.views.get(name))]
    taken, left = [name for name in resized if name in kept], [name for name in resized if name not in kept]
    if not taken or not left:
        return []
    return [f"The fine-tune adds tokens to {some(taken)} and to {some(left)}. Select all of these, or none."]


def _resizes_a_table(change: Change, original: Tensor | None) -> bool:
    if not isinstance(original, Weight) or original.role is not Role.TOKEN_TABLE:
        return False
    return change.new_rows is not None or change.tensor.shape not in (original.shape, ())


def _has_rows(change: Change, count: int) -> bool:
    return change.tensor.shape[:1] in ((count,), (count + 1,))
