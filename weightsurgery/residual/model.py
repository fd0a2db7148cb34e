"""A residual: everything that a fine-tune changed in its source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.sidefiles import SideChange
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.residual.updates import Update, kind_of


@dataclass(frozen=True)
class NewRows:
    """Rows of an embedding that the source lacks, with their token ids in the fine-tune."""

    ids: Values
    rows: Tensor


@dataclass(frozen=True)
class Residual:
    """A tuned checkpoint is the residual whose tensors are all `whole`, until it is bound to its source."""

    name: str
    origin: Checkpoint
    """The file or state dict that it was read from."""
    updates: Mapping[str, Update] = field(default_factory=dict)
    whole: Mapping[str, Tensor] = field(default_factory=dict)
    """Tuned values in full. Once bound, only those that the source lacks or that are `replaced`."""
    replaced: frozenset[str] = frozenset()
    """Those of `whole` that take the place of the target's tensor."""
    new_rows: Mapping[str, NewRows] = field(default_factory=dict)
    untied: Mapping[str, str] = field(default_factory=dict)
    """Updated names that the source has only as an alias, each with the name that it stores."""
    parents: Mapping[str, str | Tensor] = field(default_factory=dict)
    """What is known of each source tensor: its sampled digest, or its approximate values."""
    side: SideChange | None = None
    """None until bound, if the origin's own side files are the tuned ones."""
    spectral: bool = False
    """Whether it was trained in its source's singular basis."""
    record: Document = field(default_factory=dict)
    """How it was made, if it says."""
    notes: tuple[str, ...] = ()
    is_checkpoint: bool = False
    """It was opened from a tuned model, and is not yet bound."""

    @property
    def label(self) -> str:
        return self.origin.label

    @property
    def kind(self) -> str:
        """As `extract` calls it. Vectors and a few awkward layers are dense in every kind."""
        kinds = set(map(kind_of, self.updates.values()))
        return "svft" if self.spectral or "band" in kinds else "lora" if "lowrank" in kinds else "dense"

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.updates, *self.whole, *self.new_rows]))
