"""Pairs the tensors of two checkpoints, by name and through ties, and fills in partial checkpoints."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightsurgery.checkpoint import grounding_dino, ties
from weightsurgery.checkpoint.compare import RELATED, direction
from weightsurgery.checkpoint.model import Checkpoint, is_weight
from weightsurgery.checkpoint.names import Renames, Spelling, homeless, match
from weightsurgery.checkpoint.tensor import Shape, Shaped
from weightsurgery.errors import SurgeryError, nearest, refuse_all


@dataclass(frozen=True)
class Pairing:
    pairs: Mapping[str, Sequence[str]]
    """For each of their tensors that has a counterpart: ours, then any that we store twice and they once."""
    tied: Collection[str]
    """Their names that we know only as an alias of a tensor stored under another name."""
    spell: Spelling
    how: str


def pair(
    theirs: Checkpoint, ours: Checkpoint, renames: Renames | None = None, *, needed: Collection[str] | None = None
) -> Pairing:
    """Pair their tensors with ours. `needed` are the ones that must find a partner; without it, any may be new."""
    sought = theirs.tensors if needed is None else dict.fromkeys(needed)

    def worth_asking(found: Mapping[str, str]) -> bool:
        left = [name for name in sought if name not in found and is_weight(name, theirs.tensors[name])]
        stand_ins = ties.StandIns(theirs, ours, found)
        left = [name for name in left if not stand_ins.of(name)]
        return bool(left) and (needed is not None or not found or bool(look_alikes(left, theirs, ours, found.values())))

    matching = match(theirs.tensors, ours, renames=renames, config=theirs.config, worth_asking=worth_asking)
    forward = dict(matching.pairs)
    backward = {mine: name for name, mine in forward.items()}
    pairs, tied = {name: [mine] for name, mine in forward.items()}, set()
    stand_ins = ties.StandIns(theirs, ours, forward)
    for name in sought:
        if name not in forward and (stored := stand_ins.of(name)):
            pairs[name] = [stored]
            tied.add(name)
            backward.setdefault(stored, name)
    shapes = {theirs.tensors[name].shape[1:] for name in sought}
    stand_ins = ties.StandIns(ours, theirs, {mine: name for mine, name in backward.items() if name in sought})
    for mine, tensor in ours.tensors.items():
        if mine not in backward and tensor.shape[1:] in shapes and is_weight(mine, tensor):
            owner = stand_ins.of(mine)
            if owner is not None and owner in sought:
                pairs.setdefault(owner, []).append(mine)
    return Pairing(pairs, tied, matching.spell, matching.how)


def look_alikes(
    names: Sequence[str], theirs: Checkpoint, ours: Checkpoint, taken: Collection[str], *, certain: bool = False
) -> dict[str, str]:
    """For those of `names` that seem to be one of our unmatched tensors under another name: that tensor."""
    used = set(taken)
    free: dict[Shape, list[str]] = {}
    for name, tensor in ours.tensors.items():
        if name not in used and is_weight(name, tensor) and tensor.size >= (16 if certain else 1):
            free.setdefault(tensor.shape, []).append(name)
    samples: dict[Shape, np.ndarray] = {}
    found = {}
    for name in names:
        shape = theirs.tensors[name].shape
        if shape in free:
            if shape not in samples:
                samples[shape] = np.stack([direction(ours.tensors[mine], centred=certain) for mine in free[shape]])
            likeness = samples[shape] @ direction(theirs.tensors[name], centred=certain)
            likeness = np.nan_to_num(likeness, nan=0 if certain else 1)
            # Constant values say nothing, but a module that lost one name and gained another does: gamma and weight.
            likeness += [mine.rpartition(".")[0] == name.rpartition(".")[0] != "" for mine in free[shape]]
            if likeness.max() > (0.9 if certain else RELATED):
                found[name] = free[shape][int(likeness.argmax())]
    return found


def nothing_matches(theirs: str, names: Collection[str], ours: Checkpoint) -> SurgeryError:
    name = next(iter(names))
    return SurgeryError(
        f"No tensor of {theirs} matches one of {ours.label}. For {name} the nearest are: "
        f"{nearest(name, ours.tensors)}. Check the inputs, or match them with --rename OLD=NEW."
    )


def shape_mismatch(
    name: str, first: Shaped, first_owner: str, second: Shaped, second_owner: str, remedy: str = ""
) -> str:
    return (
        f"{name} is {first.shape} in {first_owner} and {second.shape} in {second_owner}. "
        f"Leave it out with --exclude {name!r}{remedy}."
    )


def in_style_of(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """The checkpoint with its attention packed or split as `other` has it, where the two Grounding DINOs differ."""
    if not grounding_dino.in_transformers_names(other.tensors):
        return checkpoint
    return replace(checkpoint, tensors=grounding_dino.unpack_attention(checkpoint.tensors))


def fill_in(partial: Checkpoint, base: Checkpoint, renames: Renames | None = None) -> Checkpoint:
    """`base` with the tensors of `partial` in place of its own."""
    partial = in_style_of(partial, base)
    weights = [name for name, tensor in partial.tensors.items() if is_weight(name, tensor)]
    pairing = pair(partial, base, renames, needed=weights)
    if not pairing.pairs:
        raise nothing_matches(partial.label, partial.tensors, base)
    problems = homeless([name for name in weights if name not in pairing.pairs], partial.label, base)
    tensors = dict(base.tensors)
    for name, homes in pairing.pairs.items():
        tensor = partial.tensors[name]
        if tensor.shape != base.tensors[homes[0]].shape:
            problems.append(
                f"{name} is {tensor.shape} in {partial.label} and {tensors[homes[0]].shape} in {base.label}."
            )
        tensors |= dict.fromkeys([*ties.twins(base, homes[0]), *homes], tensor)
    refuse_all(problems)
    return replace(
        base,
        label=partial.label,
        name=partial.name,
        tensors=tensors,
        files={**base.files, **partial.files},
        paths=(*partial.paths, *base.paths),
    )
