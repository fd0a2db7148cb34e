"""A fine-tune as a format reads it: changes under its own names, before its source is known."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar

from weightsurgery.delta.update import Update
from weightsurgery.documents import Document
from weightsurgery.model.model import Model
from weightsurgery.model.side_files import SideChange
from weightsurgery.model.structure import Structure
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Updated


@dataclass(frozen=True)
class NewRows:
    """Rows of a token table that the source lacks, with their token ids."""

    ids: Values
    rows: Tensor


class Reach(Enum):
    """How much of a change reaches the other names of a tied weight."""

    ALL = auto()
    """The tensor itself changed."""
    VALUES = auto()
    """The values are the tensor's, but the update is one layer's alone, as a LoRA's is."""
    NOTHING = auto()
    """The layer was given a copy of its own."""


@dataclass(frozen=True)
class Change:
    """What a fine-tune says about one tensor: its tuned values, an update, or values with an update on top."""

    values: Tensor | None = None
    update: Update | None = None
    new_rows: NewRows | None = None
    replaces: bool = False
    """The values take the place of the target's, and are no update of the source's."""
    parent: str | Tensor | None = None
    """What is known of the source's tensor: its sampled digest, or its approximate values."""
    reach: Reach = Reach.ALL
    parent_digest: str | None = None
    """The digest of all of the source's tensor. It takes long to check, so the engine does that."""

    @property
    def tensor(self) -> Tensor:
        """Whichever it has of values, update and new rows."""
        found = self.values or self.update or (self.new_rows.rows if self.new_rows else None)
        assert found is not None
        return found

    def tuned(self, original: Tensor) -> Tensor:
        """The tuned values, given the source's."""
        base = self.values or original
        return Updated(base, self.update) if self.update else base


@dataclass(frozen=True)
class FineTune:
    """A residual, an adapter or a tuned model."""

    is_model: ClassVar[bool] = False
    """Whether it is a whole or partial checkpoint."""
    has_stored_names: ClassVar[bool] = True
    """Otherwise its names are those of a model in memory."""

    name: str
    origin: Model
    """The file or state dict that it was read from."""
    changes: Mapping[str, Change] = field(default_factory=dict)
    untied: Mapping[str, str] = field(default_factory=dict)
    """Changed names that the source has only as an alias, each with the name that it stores."""
    side: SideChange | None = None
    """None if the origin's own side files are the tuned ones."""
    spectral: bool = False
    """Whether it was trained in its source's singular basis."""
    record: Document = field(default_factory=dict)
    """How it was made, if it says."""

    @property
    def label(self) -> str:
        return self.origin.label

    @property
    def names(self) -> list[str]:
        return self.structure.all_names

    @property
    def kind(self) -> str:
        """As `extract` calls it. Vectors and a few awkward layers are dense in every kind."""
        kinds = {change.update.kind for change in self.changes.values() if change.update}
        if self.spectral or "band" in kinds:
            return "svft"
        return "lora" if "lowrank" in kinds else "dense"

    @property
    def base_name(self) -> str | None:
        """What it says that it was made for, if its record does not."""
        return None

    @cached_property
    def structure(self) -> Structure:
        tensors = {name: change.tensor for name, change in self.changes.items()}
        return Structure.of(self.label, tensors, self.origin.config, split=False, on_disk=self.has_stored_names)

    def for_source(self, source: Model) -> "FineTune":
        """The fine-tune under the names that it has for this source. A format may need the source to tell."""
        return self

    def likeness_to(self, source: Model) -> float | None:
        """The cosine between this source and the model that the fine-tune was made on, where only the format knows."""
        return None

    def changes_on(self, originals: Mapping[str, Tensor], source: Model) -> Mapping[str, Change]:
        """The changes, once the source's tensor is known for those names that have one. A format may need it."""
        return self.changes


class TunedModel(FineTune):
    """A checkpoint, all of whose tensors are tuned values."""

    is_model = True

    @classmethod
    def of(cls, model: Model, name: str | None = None) -> "TunedModel":
        changes = {root: Change(weight.tensor) for root, weight in model.structure.weights.items()}
        return cls(name or model.stem, model, changes)

    def for_source(self, source: Model) -> "TunedModel":
        origin = self.origin.without_strays(source)
        return self if origin is self.origin else self.of(origin, self.name)

    @cached_property
    def structure(self) -> Structure:
        return self.origin.structure
