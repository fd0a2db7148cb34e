"""Class names in a config. DETR's head has unused rows, which fine-tunes claim for new classes."""

import re
from collections.abc import Mapping

from weightsurgery.checkpoint.documents import Document


def is_unused(name: str) -> bool:
    return bool(re.fullmatch(r"N/A|LABEL_\d+", name))


def labels_of(config: Document) -> dict[int, str]:
    stated = config.get("id2label")
    return {int(row): str(name) for row, name in stated.items() if row.isdecimal()} if isinstance(stated, dict) else {}


def with_labels(config: Document, claimed: Mapping[int, str]) -> Document:
    """The config with these rows named, and listed under `learnt_rows`."""
    labels = labels_of(config) | dict(claimed)
    return config | {
        "id2label": {str(row): name for row, name in labels.items()},
        "label2id": {name: row for row, name in labels.items()},
        "learnt_rows": sorted({*config.get("learnt_rows", ()), *claimed}),
    }
