"""Pairs two lists of tensor names: equal names, the user's renames, and prefixes that one side lacks."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile

from weightsurgery.errors import SurgeryError
from weightsurgery.model.families import grounding_dino

Renames = Mapping[str, str]
Spelling = Callable[[str], str]
PrefixSwap = tuple[str, str]
"""The prefix to drop from their names, and the one to add."""

# What DataParallel, torch.compile, FSDP and PEFT put into names. None of it is part of the model.
_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|_orig_mod\.)+|(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_OUTER = ("model.", "transformer.")
_LANGUAGE_MODEL = re.compile(r"language_model|text_model|(^|\.)llm\.")
_DEEPEST_PREFIX = 6


class AmbiguousPrefixError(SurgeryError):
    """Two prefixes match equally many names."""


@dataclass(frozen=True)
class NamePairs:
    pairs: Mapping[str, str]
    """Our name for each of theirs that has one."""
    spell: Spelling = str
    """How we would name a tensor that only they have."""
    means: tuple[str, ...] = ()
    """What it took beyond equal names and a prefix, for a note."""


def bare(name: str) -> str:
    """The name without what wrappers put into it."""
    return _WRAPPERS.sub("", name)


def renamer(renames: Renames, theirs: Collection[str], ours: Collection[str]) -> Spelling:
    """Replaces OLD by NEW, for each of the user's rules that is about this pair of inputs."""

    def applies(old: str, new: str) -> bool:
        we_share_old = all(name in ours for name in theirs if old in name)
        only_we_use_new = any(new in name for name in ours) and not any(new in name for name in theirs)
        return not we_share_old or only_we_use_new

    rules = [(old, new) for old, new in renames.items() if applies(old, new)]

    def rename(name: str) -> str:
        for old, new in rules:
            name = name.replace(old, new, 1)
        return name

    return rename


def pair_names(
    theirs: Collection[str], ours: Collection[str], label: str, renames: Renames, *, heads_go_outside: bool = True
) -> NamePairs:
    """One to one. `label` names our side in messages.

    A new tensor is spelt under our prefix only if nothing of ours lies outside it, and not `heads_go_outside`.
    """
    if not renames and all(name in ours for name in theirs):
        return NamePairs({name: name for name in theirs})
    renamed = renamer(renames, theirs, ours)
    means = ("--rename",) if any(renamed(name) != name for name in theirs) else ()
    differ_in_code = grounding_dino.in_transformers_names(theirs) != grounding_dino.in_transformers_names(ours)
    translate = grounding_dino.translate if differ_in_code else str
    their_keys, our_keys = _keys(theirs, renamed, translate), _keys(ours, str, translate)
    drop, add = _best_prefix(their_keys, our_keys, label)

    def moved(key: str) -> str:
        return add + key.removeprefix(drop) if key.startswith(drop) else key

    all_inside = not heads_go_outside and all(key.startswith(add) for key in our_keys)
    pairs = {name: our_keys.pop(moved(key)) for key, name in their_keys.items() if moved(key) in our_keys}
    # A head lies outside the prefix on both sides.
    pairs |= {name: our_keys.pop(key) for key, name in their_keys.items() if name not in pairs and key in our_keys}
    wrapper = _WRAPPERS.match(next(iter(pairs.values()), ""))

    def spell(name: str) -> str:
        key = translate(bare(renamed(name)))
        lies_inside = key.startswith(drop) and (drop or all_inside)
        return (wrapper[0] if wrapper else "") + (moved(key) if lies_inside else key)

    return NamePairs(pairs, spell, means)


def _keys(names: Collection[str], renamed: Spelling, translate: Spelling) -> dict[str, str]:
    """Each name under the spelling that is compared: without wrappers, unless two would then be the same."""
    for unwrapped in (bare, str):
        keys = {translate(unwrapped(renamed(name))): name for name in names}
        if len(keys) == len(names):
            return keys
    first, second = next((keys[translate(renamed(name))], name) for name in names if name not in keys.values())
    raise SurgeryError(f"{first} and {second} would both be matched as {renamed(first)}. Narrow --rename, or drop one.")


def _best_prefix(theirs: Collection[str], ours: Collection[str], label: str) -> PrefixSwap:
    """The swap that matches the most names."""
    exact = sum(name in ours for name in theirs)
    if exact == min(len(theirs), len(ours)):
        return "", ""
    votes = Counter({("", ""): exact})
    votes.update((prefix, "") for prefix in _prefixes(theirs, ours))
    votes.update(("", prefix) for prefix in _prefixes(ours, theirs))
    if max(votes.values()) < min(len(theirs), len(ours)):
        nested = _nested_votes(theirs, ours)
        votes = nested if max(nested.values(), default=0) > max(votes.values()) else votes
    most = max(votes.values())
    best = [swap for swap, count in votes.items() if count == most]
    if len(best) == 1 or ("", "") in best:
        return best[0]
    # A language model that was tuned alone may fit a vision tower's layers just as well.
    of_language = [swap for swap in best if _LANGUAGE_MODEL.search("".join(swap)) and set(swap) & set(_OUTER)]
    if len(of_language) == 1:
        return of_language[0]
    options = " or ".join(repr("".join(swap)) for swap in best[:2])
    raise AmbiguousPrefixError(
        f"Names match {label} equally well with the prefix {options}. Choose with --rename OLD=NEW."
    )


def _nested_votes(theirs: Collection[str], ours: Collection[str]) -> Counter[PrefixSwap]:
    """For prefixes on both sides. One must be a usual outer name: `encoder.` never stands in for `decoder.`."""
    found: set[tuple[PrefixSwap, str]] = set()
    for outer in _OUTER:
        for swap_order, (longer, shorter) in ((1, (ours, theirs)), (-1, (theirs, ours))):
            inner = {name.removeprefix(outer) for name in shorter if name.startswith(outer)}
            for prefix, rest in _splits(longer, inner):
                drop, add = (outer, prefix)[::swap_order]
                found.add(((drop, add), rest))
    return Counter(sorted(swap for swap, _ in found))


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> list[str]:
    return [prefix for prefix, _ in _splits(longer, shorter)]


def _splits(longer: Collection[str], shorter: Collection[str]) -> list[tuple[str, str]]:
    """Each way to write one of `longer` as a prefix and one of `shorter`."""
    found = []
    for name in longer if shorter else []:
        prefix = ""
        for part in name.split(".", _DEEPEST_PREFIX)[:-1]:
            prefix += part + "."
            if name[len(prefix) :] in shorter:
                found.append((prefix, name[len(prefix) :]))
    return found


def common_modules(first: str, second: str) -> str:
    """The modules that two names both lie in, as "model.layers." for layers 1 and 12."""
    pairs = zip(first.split(".")[:-1], second.split(".")[:-1], strict=False)
    return "".join(f"{part}." for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def block_of(name: str) -> tuple[str, int, str] | None:
    """A name split at its first number, as ("model.layers.", 3, ".mlp.up_proj.weight"); None outside any stack."""
    found = re.search(r"(?:^|(?<=\.))\d{1,6}(?=\.)", name, re.ASCII)
    return (name[: found.start()], int(found[0]), name[found.end() :]) if found else None


def ending_of(name: str) -> tuple[str, ...]:
    """What stays of a name whatever wraps the model."""
    return tuple(_WRAPPERS.sub("", name).split(".")[-3:])


def part_of(name: str) -> str:
    """The folder or file of further weights that holds a tensor, as `2_Dense` for `2_Dense/linear.weight`."""
    return name.rpartition("/")[0]
