"""The wording of the ways in which two inputs can fail to fit."""

from collections.abc import Collection, Iterable, Sequence

from weightsurgery.errors import SurgeryError, nearest
from weightsurgery.model.matching import Matching
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import weights_in
from weightsurgery.tensors import compare
from weightsurgery.tensors.tensor import Shaped, Tensor

NO_TOKENIZERS = ", or give each input its tokenizer so that rows can be matched by token"
_HINTS = 20
_LAYOUTS_CHECKED = 12
_CLOSELY_RELATED = 0.9


def no_counterpart(names: Sequence[str], owner: str, home: Structure, remedy: str = "") -> list[str]:
    """A problem for each of `owner`'s tensors that `home` lacks. Only those that will be shown get the costly hint."""
    return [
        f"{name} of {owner} has no counterpart in {home.label}"
        + (f" (nearest: {nearest(name, home.layout)})" if index < _HINTS else "")
        + f". Match it with --rename OLD=NEW{remedy} or leave it out with --exclude."
        for index, name in enumerate(names)
    ]


def nothing_matches(theirs: str, names: Collection[str], ours: Structure) -> SurgeryError:
    name = next(iter(names))
    return SurgeryError(
        f"No tensor of {theirs} matches one of {ours.label}. For {name} the nearest are: "
        f"{nearest(name, ours.layout)}. Check the inputs, or match them with --rename OLD=NEW."
    )


def shape_mismatch(
    name: str, first: Shaped, first_owner: str, second: Shaped, second_owner: str, remedy: str = ""
) -> str:
    return (
        f"{name} is {first.shape} in {first_owner} and {second.shape} in {second_owner}. "
        f"Leave it out with --exclude {name!r}{remedy}."
    )


def not_floats(tensor: Tensor, original: Tensor) -> str:
    return f"{tensor.label} holds integers, but {original.label} holds floats. It may be quantized."


def misread_layouts(matching: Matching, names: Iterable[str]) -> list[str]:
    """For two related models: the layers whose values show that one side fuses them in an unknown order."""
    across: list[tuple[Tensor, Tensor]] = []
    alike: list[tuple[Tensor, Tensor]] = []
    for name in names:
        own, view = matching.theirs.named[name], matching.views.get(name)
        if view is not None and own.is_matrix and own.shape == view.shape:
            ours = weights_in(view)
            same_layout = len(ours) == 1 and ours[0].is_part == own.is_part
            (alike if same_layout else across).append((own, view))
    if not across or (compare.median_cosine(alike) or 0) < _CLOSELY_RELATED:
        return []
    return [
        f"{own.label} does not have the values of {view.label}, although the models are related. One of them fuses "
        "its layers in an order that is not known. Save both in one layout, or leave these out with --exclude."
        for own, view in across[:_LAYOUTS_CHECKED]
        if compare.cosine(own, view) < compare.RELATED
    ]
