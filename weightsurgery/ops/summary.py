"""What a command reports."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from weightsurgery.delta.finetune import FineTune
from weightsurgery.documents import Document


@dataclass(frozen=True)
class Summary:
    """Figures that a run did not measure, as in a dry run, are None."""

    operation: str
    out: Path | None
    """None if the result is in memory."""
    changed: int = 0
    copied: int = 0
    added: int = 0
    options: Document = field(default_factory=dict)
    """The method's options, with defaults resolved."""
    distance_from_addition: float | None = None
    """‖moved update − plain update‖ / ‖plain update‖."""
    kept: float | None = None
    """The share of the update's squared norm that survived compression."""
    lost_to_rounding: float | None = None
    """‖written update − intended update‖² / ‖intended update‖²."""
    notes: tuple[str, ...] = ()
    dry_run: bool = False
    state_dict: dict[str, Any] | None = field(default=None, repr=False)
    """The result, if the target was a state dict and no `out` was given."""
    side_files: dict[str, bytes] | None = field(default=None, repr=False)
    """The side files that go with `state_dict`."""
    residual: FineTune | None = field(default=None, repr=False)
    """Likewise, if a residual was emitted."""

    @property
    def rounding_error(self) -> float | None:
        """‖written update − intended update‖ / ‖intended update‖."""
        return None if self.lost_to_rounding is None else math.sqrt(self.lost_to_rounding)

    @property
    def compression_error(self) -> float | None:
        """‖what compression dropped‖ / ‖update‖."""
        return None if self.kept is None else math.sqrt(max(0.0, 1 - self.kept))

    def as_json(self) -> Document:
        shown = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        shown |= {"rounding_error": self.rounding_error, "compression_error": self.compression_error}
        return shown | {"out": None if self.out is None else str(self.out)}
