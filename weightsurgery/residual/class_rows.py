"""New classes claim unused rows of DETR's class head. Residuals trained apart claim the same ones, so rows move."""

from collections.abc import Mapping

from weightsurgery.checkpoint import configs, documents
from weightsurgery.checkpoint.labels import unused_rows, used_rows, with_labels
from weightsurgery.checkpoint.model import Files, config_of
from weightsurgery.checkpoint.sidefiles import SideChange
from weightsurgery.checkpoint.tensor import MemoryTensor, Tensor
from weightsurgery.errors import SurgeryError
from weightsurgery.residual.updates import Update


def is_class_head(name: str) -> bool:
    return "class_labels_classifier." in name


def claimed_rows(side: SideChange) -> tuple[SideChange, dict[int, str]]:
    """The change without its claims, and the name that it gives each row it claims."""
    if b'"learnt_rows"' not in side.after.get("config.json", b""):
        return side, {}
    was, now = config_of(side.before, "the source"), config_of(side.after, "the fine-tune")
    claims = {row: name for name, row in used_rows(now).items() if row in unused_rows(was)}
    if not claims:
        return side, {}
    rest = documents.readable(configs.take(now, was, ("id2label", "label2id", "learnt_rows")))
    return SideChange(side.before, {**side.after, "config.json": rest}), claims


def place_claims(claims: Mapping[int, str], files: Files) -> tuple[dict[str, bytes], dict[int, int]]:
    """The files with the claims entered, and the new row for each claim whose own row is taken."""
    if not claims:
        return dict(files), {}
    config = config_of(files, "the output")
    rows, unused = used_rows(config), unused_rows(config)
    free, places = [row for row in unused if row not in claims], {}
    for row, name in claims.items():
        if name not in rows and row not in unused and not free:
            raise SurgeryError(
                f"The class head has no unused row left for {name!r}. Combine fewer classes in one model."
            )
        places[row] = rows[name] if name in rows else row if row in unused else free.pop(0)
    entered = documents.readable(with_labels(config, {places[row]: name for row, name in claims.items()}))
    return {**files, "config.json": entered}, {row: place for row, place in places.items() if row != place}


def relocate(update: Update, source: Tensor, target: Tensor, moves: Mapping[int, int]) -> Tensor:
    """The update that gives each new row of the target the values that the fine-tune gave the old one."""
    if not isinstance(update, Tensor):
        raise SurgeryError(f"{update.label} is a band, so its class cannot move to a free row. Extract it as dense.")
    change, old, new = update.matrix(), list(moves), list(moves.values())
    trained = source.matrix()[old] + change[old]
    change[old] = 0
    change[new] = trained - target.matrix()[new]
    return MemoryTensor(update.label, change.reshape(update.shape))
