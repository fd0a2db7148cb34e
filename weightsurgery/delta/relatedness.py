"""Refuses models that were trained apart: between them no arithmetic on weights carries a fine-tune."""

from collections.abc import Mapping

import numpy as np

from weightsurgery.delta.delta import Delta, WeightDelta
from weightsurgery.delta.finetune import FineTune
from weightsurgery.delta.heads import is_head
from weightsurgery.errors import SurgeryError, refuse_all
from weightsurgery.model.matching import match
from weightsurgery.model.model import Model
from weightsurgery.tensors import compare
from weightsurgery.tensors.tensor import Tensor, is_matrix
from weightsurgery.tensors.views import Updated

# A fine-tune may move far from its source, but never to where a separately trained model lies.
_DESCENDED = 0.1
# One layer may drift much further than a model's median does. Over this many values, chance stays near the limit.
_UNRELATED_LAYER, _ALIKE, _FEWEST_VALUES = 0.25, 0.8, 64


def require_related(delta: Delta, source: Model, earlier: Delta | None = None) -> None:
    """For a delta that is aligned with its target. Only the layers that it touches count, if it touches any.

    A shared frozen backbone proves nothing. `earlier` has passed between the same models.
    """
    target = delta.model
    layers = _updated_layers(delta)
    was_checked = earlier is not None and _updated_layers(earlier).keys() == layers.keys()
    if source is not target and not was_checked:
        pairs = [(each.source, each.target) for each in layers.values()]
        cosine = compare.median_cosine(pairs or matching_matrices(source, target))
        if cosine is not None and cosine < compare.RELATED:
            raise SurgeryError(
                f"{source.label} and {target.label} are unrelated: the median cosine of their matching layers is "
                f"{cosine:.3f}, and related models are near 1. Arithmetic cannot move a fine-tune between separately "
                "trained models. Use `ws refine`, which needs a few unlabelled samples, or pass --allow-unrelated."
            )
        _require_each_related(layers, source, target)
    _require_descended(list(layers.values()), delta.finetune.label, source)


def _updated_layers(delta: Delta) -> dict[str, WeightDelta]:
    return {name: each for name, each in delta.weights.items() if each.update and is_matrix(each.source.shape)}


def require_own_base(finetune: FineTune, source: Model) -> None:
    """An adapter fits any model of its shape, and means something only on a relative of its own base."""
    cosine = finetune.likeness_to(source)
    if cosine is not None and cosine < compare.RELATED:
        raise SurgeryError(
            f"{finetune.label} was made on {finetune.base_name or 'a model'}, whose weights are unrelated to those of "
            f"{source.label} (median cosine {cosine:.3f}). Name its own base, or pass --allow-unrelated."
        )


def _require_each_related(layers: Mapping[str, WeightDelta], source: Model, target: Model) -> None:
    """A model may have a layer that was trained afresh, where an update of the source's means nothing."""
    refuse_all(
        [
            f"{name} is unrelated in {source.label} and {target.label}, although the models are related. Keep the "
            f"target's with --exclude {name!r}, take the tuned one with --copy {name!r}, or pass --allow-unrelated."
            for name, each in layers.items()
            if _are_unrelated(each.source, each.target)
        ]
    )


def _are_unrelated(first: Tensor, second: Tensor) -> bool:
    if first.size < _FEWEST_VALUES:
        return False
    # One short read clears nearly every layer.
    start = (first.size - _FEWEST_VALUES) // 2
    one, other = (each.values(start, start + _FEWEST_VALUES).astype(np.float64) for each in (first, second))
    with np.errstate(all="ignore"):
        looks_alike = one @ other > _ALIKE * np.sqrt((one @ one) * (other @ other))
    return not looks_alike and compare.cosine(first, second) < _UNRELATED_LAYER


def _require_descended(layers: list[WeightDelta], label: str, source: Model) -> None:
    """Only dense updates can be the difference between two separately trained models, and a head alone says nothing."""
    body = [each for each in layers if not is_head(each)]
    dense = [(each.source, each.update) for each in body if each.update and each.update.stored_size == each.update.size]
    if 2 * len(dense) <= len(body):
        return
    cosine = compare.median_cosine([(Updated(original, update), original) for original, update in dense])
    if cosine is not None and cosine < _DESCENDED:
        raise SurgeryError(
            f"{label} is unrelated to {source.label} (median cosine {cosine:.3f}), so it is not its "
            "fine-tune. Name the model that it was trained from, or pass --allow-unrelated."
        )


def matching_matrices(source: Model, target: Model) -> list[tuple[Tensor, Tensor]]:
    matching = match(source.structure, target.structure, wanted=())
    pairs = ((matching.theirs.named[name], view) for name, view in matching.views.items())
    return [(own, view) for own, view in pairs if own.is_matrix and own.shape == view.shape]
