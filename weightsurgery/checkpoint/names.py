"""The one place that matches tensor names between two inputs.

In order: the user's renames; exact names; a prefix that one side lacks; then, only if names are left over
that the caller cares about, the names under which transformers would load both sides.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from weightsurgery.checkpoint import grounding_dino
from weightsurgery.checkpoint.blueprint import blueprint
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.errors import SurgeryError, nearest

Renames = Mapping[str, str]
Spelling = Callable[[str], str]

# What DataParallel, torch.compile, FSDP and PEFT put into names. None of it is part of the model.
_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|_orig_mod\.)+|(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_OUTER = re.compile(r"^(model|transformer)\.")
_DEEPEST_PREFIX = 6
_HINTS = 20


@dataclass(frozen=True)
class Matching:
    pairs: Mapping[str, str]
    """Our name for each of theirs that has one."""
    spell: Spelling
    """How we would name a tensor that only they have."""
    how: str = ""
    """What it took beyond equal names, for a note."""


def match(
    theirs: Collection[str],
    ours: Checkpoint,
    *,
    renames: Renames | None = None,
    config: Document | None = None,
    worth_asking: Callable[[Mapping[str, str]], bool] | None = None,
) -> Matching:
    """Pair their names with our tensors, one to one. `config` is theirs, in case we have none.

    `worth_asking` sees the pairs found without transformers, and says whether the rest justify importing it.
    """
    if all(name in ours.tensors for name in theirs) and not renames:
        return Matching({name: name for name in theirs}, _same)
    renamed = _renamer(renames or {}, theirs, ours.tensors)
    spell = renamed
    spell_ours: Spelling = _same
    how = ["--rename"] if any(renamed(name) != name for name in theirs) else []
    if grounding_dino.in_transformers_names(theirs) != grounding_dino.in_transformers_names(ours.tensors):
        spell, spell_ours = (lambda name: grounding_dino.translate(_bare(renamed(name)))), _translated
    found = _by_prefix(theirs, ours, spell, spell_ours, how)
    if len(found.pairs) == min(len(theirs), len(ours.tensors)) or not (worth_asking and worth_asking(found.pairs)):
        return found
    plan = blueprint(ours.config) or blueprint(config or {})
    if plan is None:
        return found
    loaded = _by_prefix(
        theirs,
        ours,
        lambda name: plan.memory_name(_bare(spell(name))),
        lambda name: plan.memory_name(_bare(spell_ours(name))),
        [*how, "transformers' renames"],
    )
    if len(loaded.pairs) <= len(found.pairs):
        return found
    return Matching(loaded.pairs, found.spell if found.pairs else renamed, loaded.how)


def homeless(names: Sequence[str], owner: str, home: Checkpoint, remedy: str = "", earlier: int = 0) -> list[str]:
    """A problem for each of `owner`'s tensors that `home` lacks. Only those that will be shown get the costly hint."""
    return [
        f"{name} of {owner} has no counterpart in {home.label}"
        + (f" (nearest: {nearest(name, home.tensors)})" if index < _HINTS else "")
        + f". Match it with --rename OLD=NEW{remedy} or leave it out with --exclude."
        for index, name in enumerate(names, earlier)
    ]


def _same(name: str) -> str:
    return name


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _translated(name: str) -> str:
    return grounding_dino.translate(_bare(name))


def _renamer(renames: Renames, theirs: Collection[str], ours: Collection[str]) -> Spelling:
    """Replace OLD by NEW, for each rule that is about this pair of inputs: we do not use OLD, or we also use NEW."""
    rules = [
        (old, new)
        for old, new in renames.items()
        if not all(name in ours for name in theirs if old in name)
        or (any(new in name for name in ours) and not any(new in name for name in theirs))
    ]

    def rename(name: str) -> str:
        for old, new in rules:
            name = name.replace(old, new, 1)
        return name

    return rename


def _by_prefix(
    theirs: Collection[str], ours: Checkpoint, spell: Spelling, spell_ours: Spelling, how: list[str]
) -> Matching:
    their_keys, our_keys = _keys(theirs, spell), _keys(ours.tensors, spell_ours)
    drop, add = _best_prefix(their_keys, our_keys, ours.label)

    def moved(key: str) -> str:
        return add + key.removeprefix(drop) if key.startswith(drop) else key

    pairs = {name: our_keys.pop(moved(key)) for key, name in their_keys.items() if moved(key) in our_keys}
    # A head lies outside the prefix on both sides.
    pairs |= {name: our_keys.pop(key) for key, name in their_keys.items() if name not in pairs and key in our_keys}
    example = next(((name, pairs[name]) for name in theirs if pairs.get(name, name) != name), None)
    wrapper = _WRAPPERS.match(next(iter(pairs.values()), ""))

    def spell_new(name: str) -> str:
        return (wrapper[0] if wrapper else "") + _bare(spell(name)).removeprefix(drop)

    note = f"{' and '.join(how or ['a prefix'])}, as {example[0]} = {example[1]}" if example else ""
    return Matching(pairs, _keeping_prefix(spell_new, add, ours) if add else spell_new, note)


def _keeping_prefix(spell: Spelling, prefix: str, ours: Checkpoint) -> Spelling:
    """New tensors go under our prefix only if nothing of ours lies outside it and no config says where heads go."""
    inside = not ours.config and all(_bare(name).startswith(prefix) for name in ours.tensors)
    return (lambda name: prefix + spell(name)) if inside else spell


def _keys(names: Collection[str], spell: Spelling) -> dict[str, str]:
    """Each name under its spelling without wrappers, unless two would then be the same."""
    for form in (lambda name: _bare(spell(name)), spell):
        keys = {form(name): name for name in names}
        if len(keys) == len(names):
            return keys
    first, second = next((keys[spell(name)], name) for name in names if keys[spell(name)] != name)
    raise SurgeryError(f"{first} and {second} would both be matched as {spell(first)}. Narrow --rename, or drop one.")


def _best_prefix(theirs: Collection[str], ours: Collection[str], label: str) -> tuple[str, str]:
    """The prefix to drop from their names and the one to add, which together match the most."""
    votes = Counter({("", ""): sum(name in ours for name in theirs)})
    votes.update((prefix, "") for prefix in _prefixes(theirs, ours))
    votes.update(("", prefix) for prefix in _prefixes(ours, theirs))
    if not votes.total():
        # Only the usual outer names may differ on both sides: `encoder.` must never stand in for `decoder.`.
        outer = {_OUTER.sub("", name): found[0] for name in theirs if (found := _OUTER.match(name))}
        votes.update(
            (outer[name[found.end() :]], found[0])
            for name in ours
            if (found := _OUTER.match(name)) and name[found.end() :] in outer
        )
    (best, count), *rest = votes.most_common(2)
    if best != ("", "") and rest and rest[0][1] == count:
        options = " or ".join(repr("".join(choice)) for choice in (best, rest[0][0]))
        raise SurgeryError(f"Names match {label} equally well with the prefix {options}. Choose with --rename OLD=NEW.")
    return best


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> list[str]:
    found = []
    for name in longer:
        prefix = ""
        for part in name.split(".", _DEEPEST_PREFIX)[:-1]:
            prefix += part + "."
            if name[len(prefix) :] in shorter:
                found.append(prefix)
    return found


def block_of(name: str) -> tuple[str, int, str] | None:
    """A name split at its first number, as ("model.layers.", 3, ".mlp.up_proj.weight"); None outside any stack."""
    found = re.search(r"(?:^|(?<=\.))\d{1,6}(?=\.)", name, re.ASCII)
    return (name[: found.start()], int(found[0]), name[found.end() :]) if found else None
