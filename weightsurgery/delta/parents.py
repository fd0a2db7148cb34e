"""Checks that updates were made for the source tensors that they now stand on."""

from collections.abc import Mapping
from typing import NamedTuple

from weightsurgery.delta.band import wrong_source
from weightsurgery.delta.finetune import Change
from weightsurgery.errors import SurgeryError
from weightsurgery.linalg.arrays import energy
from weightsurgery.linalg.sharing import share
from weightsurgery.tensors import compare
from weightsurgery.tensors.tensor import Tensor

# The squared relative error of a matrix that was rebuilt from its float32 SVD is below this.
_REBUILT = 2.5e-7


class Claim(NamedTuple):
    """What a residual says of every value of one of its source's tensors."""

    label: str
    original: Tensor
    digest: str

    def check(self) -> None:
        """The tensor itself passes, and so does its copy in bfloat16."""
        if compare.whole_digest(self.original) not in (self.digest, self.digest.partition(":")[0]):
            raise SurgeryError(wrong_source(self.label, self.original))


def claims_of(changes: Mapping[str, Change], originals: Mapping[str, Tensor], label: str) -> tuple[Claim, ...]:
    return tuple(
        Claim(f"{name} in {label}", originals[name], change.parent_digest)
        for name, change in changes.items()
        if change.parent_digest and name in originals
    )


def wrong_parents(changes: Mapping[str, Change], originals: Mapping[str, Tensor], label: str) -> list[str]:
    """A problem for each update that shows itself to be for another tensor than the source's."""

    def problem(name: str) -> str:
        return "" if is_parent(originals[name], changes[name]) else wrong_source(f"{name} in {label}", originals[name])

    updates = {name: change.update for name, change in changes.items() if change.update and name in originals}
    names = [name for name, update in updates.items() if update.shape == originals[name].shape]
    # A band's check hashes every value. The others read small samples, at which threads only hinder each other.
    hashes = not all(update.streams for update in updates.values())
    return list(filter(None, share(problem, names) if hashes else map(problem, names)))


def is_parent(original: Tensor, change: Change) -> bool:
    if isinstance(change.parent, Tensor):
        values = compare.sample(original)
        return energy(compare.sample(change.parent) - values) <= _REBUILT * energy(values)
    if change.parent is not None:
        return change.parent == compare.sampled_digest(original)
    return change.update is None or change.update.was_made_for(original)
