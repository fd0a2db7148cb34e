"""The rows of DETR's class head: which its config names, which are free, and claiming those for new classes."""

from weightsurgery.model.families.detr import CLAIMED, unused_rows, used_rows, with_labels

__all__ = ["CLAIMED", "unused_rows", "used_rows", "with_labels"]
