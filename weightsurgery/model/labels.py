"""Which label each row of a classifier's head stands for."""

import numpy as np

from weightsurgery.documents import Document
from weightsurgery.model import configs
from weightsurgery.model.configs import labels_of
from weightsurgery.model.families import detr
from weightsurgery.tensors.precision import Values

Labels = tuple[str | None, ...]
"""A name for each row. None where the config gives no real one, as with `LABEL_0`."""

# transformers leaves the labels out of a config if there are two and they have no names.
_UNSTATED_COUNT = 2


def head_row_counts(config: Document) -> tuple[int, ...]:
    """How many rows a labelled head may have: one for each label, and in a detector one more for "no object"."""
    count = len(labels_of(config))
    if not count:
        return (_UNSTATED_COUNT,) if "Classification" in configs.architecture(config) else ()
    classifies = "Classification" in configs.architecture(config)
    return (count,) if classifies else (count, count + 1)


def row_labels(config: Document, rows: int) -> Labels:
    labels, unused = labels_of(config), set(detr.unused_rows(config))
    return tuple(labels[row].casefold() if row in labels and row not in unused else None for row in range(rows))


def rows_for(have: Labels, want: Labels) -> Values:
    """For each row of `want`, which row of `have` has its label, or −1. Unnamed rows pair by their place."""
    places = {label: row for row, label in enumerate(have) if label is not None and have.count(label) == 1}
    rows = np.full(len(want), -1)
    for row, label in enumerate(want):
        if row < len(have) and have[row] == label and (label is not None or len(have) == len(want)):
            rows[row] = row
        elif label in places:
            rows[row] = places[label]
        elif len(have) == len(want) and None in (label, have[row]) and (have[row] is None or have[row] not in want):
            rows[row] = row
    return rows


def fitting(config: Document, rows: int) -> Document:
    """The config with as many labels as a new head has rows. An adapter brings its head, but no names for them."""
    stated = len(labels_of(config)) or _UNSTATED_COUNT
    if rows == stated or (rows in head_row_counts(config)[1:] and "Detection" in configs.architecture(config)):
        return config
    names = [f"LABEL_{row}" for row in range(rows)]
    named = {
        "id2label": {str(row): name for row, name in enumerate(names)},
        "label2id": {name: row for row, name in enumerate(names)},
    }
    return configs.take(config, named, ("id2label", "label2id", "num_labels"))
