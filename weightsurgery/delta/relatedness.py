"""Refuses models that were trained apart: between them no arithmetic on weights carries a fine-tune."""

from weightsurgery.delta.delta import Delta
from weightsurgery.errors import SurgeryError
from weightsurgery.model.matching import match
from weightsurgery.model.model import Model
from weightsurgery.tensors import compare
from weightsurgery.tensors.tensor import Tensor, is_matrix
from weightsurgery.tensors.views import Updated

# A fine-tune may move far from its source, but never to where a separately trained model lies.
_DESCENDED = 0.1


def require_related(delta: Delta, source: Model) -> None:
    """For a delta that is aligned with its target. Only the layers that it touches vote, if it touches any.

    A shared frozen backbone proves nothing.
    """
    target = delta.model
    updated = [(each, each.update) for each in delta.weights.values() if each.update and is_matrix(each.source.shape)]
    cosine = compare.median_cosine([(each.source, each.target) for each, _ in updated] or _matrices(source, target))
    if cosine is not None and cosine < compare.RELATED:
        raise SurgeryError(
            f"{source.label} and {target.label} are unrelated: the median cosine of their matching layers is "
            f"{cosine:.3f}, and related models are near 1. Arithmetic cannot move a fine-tune between separately "
            "trained models. Use `ws refine`, which needs a few unlabelled samples, or pass --allow-unrelated."
        )
    # Only a dense update can be the difference between two separately trained models.
    dense = [(each.source, update) for each, update in updated if update.stored_size == update.size]
    cosine = compare.median_cosine([(Updated(original, update), original) for original, update in dense])
    if cosine is not None and cosine < _DESCENDED:
        raise SurgeryError(
            f"{delta.finetune.label} is unrelated to {source.label} (median cosine {cosine:.3f}), so it is not its "
            "fine-tune. Name the model that it was trained from, or pass --allow-unrelated."
        )


def _matrices(source: Model, target: Model) -> list[tuple[Tensor, Tensor]]:
    matching = match(source.structure, target.structure, wanted=())
    pairs = ((matching.theirs.named[name], view) for name, view in matching.views.items())
    return [(own, view) for own, view in pairs if own.is_matrix and own.shape == view.shape]
