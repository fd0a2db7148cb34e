"""Checks that updates were made for the source tensors that they now stand on."""

from collections.abc import Sequence

from weightsurgery.checkpoint import compare
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.linalg.arrays import energy
from weightsurgery.linalg.sharing import share
from weightsurgery.residual.model import Residual
from weightsurgery.residual.updates import Band, Update, wrong_source

Claim = tuple[str, Tensor, Update]
"""A name in the residual, the source's tensor, and its update."""


def wrong_parents(residual: Residual, claims: Sequence[Claim]) -> list[str]:
    def problem(claim: Claim) -> str:
        name, original, update = claim
        fits = _is_parent(original, residual.parents.get(name), update)
        return "" if fits else wrong_source(f"{name} in {residual.label}", original)

    # A band's check hashes every value. The others read small samples, at which threads only hinder each other.
    hashes = any(isinstance(update, Band) for *_, update in claims)
    return list(filter(None, share(problem, claims) if hashes else map(problem, claims)))


def _is_parent(original: Tensor, parent: str | Tensor | None, update: Update) -> bool:
    if isinstance(update, Band):
        return update.digest is None or update.digest == compare.exact_digest(original)
    if isinstance(parent, Tensor):
        values = compare.sample(original)
        return energy(compare.sample(parent) - values) <= 2.5e-7 * energy(values)  # A float32 SVD's own error is less.
    return parent is None or parent == compare.sampled_digest(original)
