"""Class names in a config. DETR's head has unused rows, which fine-tunes claim for new classes."""

import re
from collections.abc import Mapping

from weightsurgery.checkpoint.documents import Document

# COCO numbered these classes but never annotated them. Configs list them under these names, or as N/A.
_NEVER_ANNOTATED = {12: "street sign", 26: "hat", 29: "shoe", 30: "eye glasses", 45: "plate", 66: "mirror"}
_NEVER_ANNOTATED |= {68: "window", 69: "desk", 71: "door", 83: "blender"}


def labels_of(config: Document) -> dict[int, str]:
    stated = config.get("id2label")
    return {int(row): str(name) for row, name in stated.items() if row.isdecimal()} if isinstance(stated, dict) else {}


def unused_rows(config: Document) -> list[int]:
    """The rows that the model was trained never to fire on."""
    labels, learnt = labels_of(config), config.get("learnt_rows", ())
    is_coco = len(labels) == 91 and labels.get(90) == "toothbrush"
    return [
        row
        for row, name in sorted(labels.items())
        if row not in learnt
        and (re.fullmatch(r"N/A|LABEL_\d+", name) or (is_coco and _NEVER_ANNOTATED.get(row) == name))
    ]


def used_rows(config: Document) -> dict[str, int]:
    unused = set(unused_rows(config))
    return {name: row for row, name in labels_of(config).items() if row not in unused}


def with_labels(config: Document, claimed: Mapping[int, str]) -> Document:
    """The config with these rows named, and listed under `learnt_rows`."""
    labels = labels_of(config) | dict(claimed)
    return config | {
        "id2label": {str(row): name for row, name in labels.items()},
        "label2id": {name: row for row, name in (*labels.items(), *claimed.items())},
        "learnt_rows": sorted({*config.get("learnt_rows", ()), *claimed}),
    }
