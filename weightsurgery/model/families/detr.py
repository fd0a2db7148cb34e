"""DETR's class head has unused rows, which fine-tunes claim for new classes.

Fine-tunes that were trained apart claim the same rows, so a class may have to move to a free one.
"""

import re
from collections.abc import Mapping

from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError
from weightsurgery.model import configs
from weightsurgery.model.configs import labels_of

CLAIMED = "learnt_rows"
"""The config's key for the rows that were claimed."""

# COCO numbered these classes but never annotated them. Configs list them under these names, or as N/A.
_NEVER_ANNOTATED = {12: "street sign", 26: "hat", 29: "shoe", 30: "eye glasses", 45: "plate", 66: "mirror"}
_NEVER_ANNOTATED |= {68: "window", 69: "desk", 71: "door", 83: "blender"}


def unused_rows(config: Document) -> list[int]:
    """The rows that the model was trained never to fire on, or that its config does not name."""
    labels, claimed = labels_of(config), config.get(CLAIMED, ())
    never_annotated = _NEVER_ANNOTATED if len(labels) == 91 and labels.get(90) == "toothbrush" else {}
    return [
        row
        for row, name in sorted(labels.items())
        if row not in claimed and (re.fullmatch(r"N/A|LABEL_\d+", name) or never_annotated.get(row) == name)
    ]


def used_rows(config: Document) -> dict[str, int]:
    unused = set(unused_rows(config))
    return {name: row for row, name in labels_of(config).items() if row not in unused}


def with_labels(config: Document, claimed: Mapping[int, str]) -> Document:
    """The config with these rows named, and listed as claimed."""
    labels = labels_of(config) | dict(claimed)
    return config | {
        "id2label": {str(row): name for row, name in labels.items()},
        "label2id": {name: row for row, name in (*labels.items(), *claimed.items())},
        CLAIMED: sorted({*config.get(CLAIMED, ()), *claimed}),
    }


def split_claims(before: Document, after: Document) -> tuple[Document, dict[int, str]]:
    """A fine-tune's config without its claims, and the name that it gives each row that it claims."""
    unused = unused_rows(before) if CLAIMED in after else []
    claims = {row: name for name, row in used_rows(after).items() if row in unused}
    return (configs.take(after, before, ("id2label", "label2id", CLAIMED)) if claims else after), claims


def place_claims(claims: Mapping[int, str], config: Document) -> tuple[Document, dict[int, int]]:
    """The config with the claims entered, and the new row for each claim whose own row is taken."""
    rows, unused = used_rows(config), unused_rows(config)
    free, places = [row for row in unused if row not in claims], {}
    for row, name in claims.items():
        if name in rows:
            places[row] = rows[name]
        elif row in unused:
            places[row] = row
        elif free:
            places[row] = free.pop(0)
        else:
            raise SurgeryError(
                f"The class head has no unused row left for {name!r}. Combine fewer classes in one model."
            )
    entered = with_labels(config, {places[row]: name for row, name in claims.items()})
    return entered, {row: place for row, place in places.items() if row != place}
