"""Merges what fine-tunes bring besides updates: heads, added tokens and side files."""

from collections.abc import Sequence

import numpy as np

from weightsurgery.checkpoint.compare import same_values
from weightsurgery.checkpoint.model import is_weight
from weightsurgery.checkpoint.tensor import MemoryTensor, Tensor
from weightsurgery.checkpoint.vocabulary import read_vocabulary
from weightsurgery.errors import SurgeryError, refuse_all, some
from weightsurgery.methods.merge.combine import Weighted
from weightsurgery.methods.merge.recipe import Recipe
from weightsurgery.methods.plan import Surgery
from weightsurgery.residual.model import NewRows
from weightsurgery.residual.transfer import Baggage


def merged_baggage(surgeries: Sequence[Surgery], recipe: Recipe) -> Baggage:
    """What several inputs added under one name has no base to be merged against, so it is averaged."""
    bags = [surgery.baggage for surgery in surgeries]
    notes = [note for bag in bags for note in bag.notes]
    other_task = any("id2label" in note for note in notes)
    whole: dict[str, Tensor] = {}
    averaged, problems = [], []
    for name in dict.fromkeys(name for bag in bags for name in bag.whole):
        found = [bag.whole[name] for bag in bags if name in bag.whole]
        if any(name in surgery.updates for surgery in surgeries):
            problems.append(
                f"One input replaces {name} and another updates it. Use --exclude {name!r} or --copy {name!r}."
            )
        elif not is_weight(name, found[0]) or all(same_values(found[0], tensor) for tensor in found[1:]):
            whole[name] = found[0]
        elif other_task or len({tensor.shape for tensor in found}) > 1:
            problems.append(
                f"The inputs each add a {name}, for different labels or shapes. Leave it out with --exclude {name!r}."
            )
        else:
            weights = [abs(_weight(recipe, index, name)) for index, bag in enumerate(bags) if name in bag.whole]
            whole[name] = Weighted(
                found, [weight / sum(weights) if any(weights) else 1 / len(found) for weight in weights]
            )
            averaged.append(name)
    refuse_all(problems)
    notes += [f"Averaged {some(averaged)}, which several inputs add."] if averaged else []
    new_rows = {name: _rows(name, bags) for name in dict.fromkeys(name for bag in bags for name in bag.new_rows)}
    if new_rows and recipe.keeps_base_tokens:
        raise SurgeryError(
            "The recipe asks for the base's tokenizer, which would drop the tokens that its models add. Use `union`."
        )
    untied = {alias: stored for bag in bags for alias, stored in bag.untied.items()}
    return Baggage(bags[-1].files, whole, new_rows, untied, tuple(dict.fromkeys(notes)))


def _weight(recipe: Recipe, index: int, name: str) -> float:
    if recipe.method == "slerp":
        return recipe.value("t", name, 0) - (1 - index)
    return 1.0 if recipe.method == "model_stock" else recipe.value("weight", name, 0, recipe.inputs[index])


def _rows(name: str, bags: Sequence[Baggage]) -> NewRows:
    tokens: dict[int, list[np.ndarray]] = {}
    padding = {}
    for bag in (bag for bag in bags if name in bag.new_rows):
        new, vocabulary = bag.new_rows[name], read_vocabulary(bag.files, "the output")
        for index, row in zip(new.ids.tolist(), np.split(new.rows.shared(), new.ids.size or 1), strict=False):
            if vocabulary and index in vocabulary.tokens:
                tokens.setdefault(index, []).append(row)
            else:
                padding[index] = [row]
    rows = padding | tokens
    return NewRows(
        np.array(list(rows), int),
        MemoryTensor(name, np.array([np.mean(each, 0) for each in rows.values()], np.float32)),
    )
