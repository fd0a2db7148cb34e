"""Finds weights that only seem new: another model has the same values under another name, or in another layout."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from weightsurgery.model.names import block_of
from weightsurgery.model.weight import Weight
from weightsurgery.tensors.precision import Values

# Unrelated weights stay far below this correlation, even over the fewest values.
_ALIKE, _FEWEST_VALUES = 0.9, 16
_STRETCH = 64
_AT_ONCE = 512


def lookalikes(theirs: Sequence[Weight], ours: Sequence[Weight]) -> Iterator[tuple[Weight, Weight]]:
    """Pairs of one of theirs and one of ours that it could have been made from. A weight may come up several times."""
    yield from _renamed_in_their_module(theirs, ours)
    yield from _correlated(theirs, ours, _shape, _spread_values)
    # Whichever layers were fused, the first row of the whole is the first row of one of them.
    yield from _correlated(theirs, ours, _row_length, _first_values)
    yield from _same_bulk(theirs, ours)


def _renamed_in_their_module(theirs: Sequence[Weight], ours: Sequence[Weight]) -> Iterator[tuple[Weight, Weight]]:
    """Constant values say nothing, but a module that lost one name and gained another does: gamma and weight."""
    homes = {(weight.name.rpartition(".")[0], weight.shape): weight for weight in ours if "." in weight.name}
    for weight in theirs:
        if (key := (weight.name.rpartition(".")[0], weight.shape)) in homes:
            yield weight, homes[key]


def _shape(weight: Weight) -> Hashable:
    return weight.shape if weight.size >= _FEWEST_VALUES else None


def _row_length(weight: Weight) -> Hashable:
    return weight.shape[-1] if weight.is_matrix and weight.shape[-1] >= _FEWEST_VALUES else None


def _spread_values(weight: Weight) -> Values:
    length = min(_STRETCH, weight.size)
    starts = {0, (weight.size - length) // 2, weight.size - length}
    return np.concatenate([weight.values(start, start + length) for start in sorted(starts)])


def _first_values(weight: Weight) -> Values:
    return weight.values(0, min(_STRETCH, weight.shape[-1]))


def _correlated(
    theirs: Sequence[Weight],
    ours: Sequence[Weight],
    kind: Callable[[Weight], Hashable],
    sample: Callable[[Weight], Values],
) -> Iterator[tuple[Weight, Weight]]:
    """Pairs of one `kind`, other than None, whose samples are alike."""
    groups: dict[Hashable, tuple[list[Weight], list[Weight]]] = {}
    for side, weights in enumerate((theirs, ours)):
        for weight in weights:
            groups.setdefault(kind(weight), ([], []))[side].append(weight)
    for key, (new, known) in groups.items():
        if key is None or not new or not known:
            continue
        references = _standardised([sample(weight) for weight in known])
        for start in range(0, len(new), _AT_ONCE):
            batch = new[start : start + _AT_ONCE]
            likeness = _standardised([sample(weight) for weight in batch]) @ references.T
            yield from (
                (weight, known[int(row.argmax())])
                for weight, row in zip(batch, likeness, strict=True)
                if row.max() > _ALIKE
            )


def _standardised(samples: list[Values]) -> Values:
    """Rows whose dot products are correlations; zero where there is none."""
    with np.errstate(all="ignore"):
        rows = np.array(samples, np.float64)
        rows -= rows.mean(1, keepdims=True)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return np.nan_to_num(rows, posinf=0, neginf=0)


def _same_bulk(theirs: Sequence[Weight], ours: Sequence[Weight]) -> Iterator[tuple[Weight, Weight]]:
    """A block whose matrices gained exactly as many values as they lost has only been laid out anew."""

    def by_block(weights: Sequence[Weight]) -> tuple[Counter[int], dict[int, Weight]]:
        sizes, examples = Counter[int](), dict[int, Weight]()
        for weight in weights:
            if weight.is_matrix and (place := block_of(weight.name)):
                sizes[place[1]] += weight.size
                examples.setdefault(place[1], weight)
        return sizes, examples

    (gained, new), (lost, known) = by_block(theirs), by_block(ours)
    yield from ((new[block], known[block]) for block, size in gained.items() if lost[block] == size)
