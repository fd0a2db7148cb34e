"""A surgery: everything that will happen to one target, known and checked before any of it is done."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.locate import PathLike
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.engine.cost import Cost
from weightsurgery.engine.stream import Tally
from weightsurgery.linalg.arrays import Put
from weightsurgery.residual.transfer import Baggage
from weightsurgery.residual.transport import Layer
from weightsurgery.residual.updates import AdapterLayer, Update


class Bench:
    """Where one tensor's linear algebra is done. Surgeries that run together share its layers."""

    def __init__(self, put: Put) -> None:
        self.put = put
        self._layers: dict[tuple[str, str], Layer] = {}

    def layer(self, source: Tensor, target: Tensor) -> Layer:
        return self._layers.setdefault((source.label, target.label), Layer(source, target, self.put))


@dataclass(frozen=True)
class Outcome:
    update: Tensor
    tally: Tally = field(default_factory=Tally)
    compact: Callable[[], Update | None] | None = None
    """Makes a smaller form of the same update for a residual file, if there is one."""


@dataclass(frozen=True)
class Deferred:
    """An update that takes passes over its whole tensor before any of it can be written."""

    compute: Callable[[Bench], Outcome]
    cost: Cost

    @classmethod
    def of(cls, update: "Tensor | Deferred") -> "Deferred":
        return update if isinstance(update, Deferred) else cls(lambda _: Outcome(update), Cost())


@dataclass(frozen=True)
class Surgery:
    target: Checkpoint
    updates: Mapping[str, Tensor | Deferred]
    baggage: Baggage
    record: Document
    stem: str
    """The output's name, if the user gives none."""
    name: str
    """Likewise, an emitted residual's."""
    inputs: tuple[Path, ...] = ()
    own_source: frozenset[str] = frozenset()
    """The tensors whose update was made on this very tensor, so that the tuned values can be had exactly."""
    adapter_layers: Mapping[str, AdapterLayer] = field(default_factory=dict)
    spectral: bool = False
    guarded: bool = True
    """Whether it is an error if the update is zero, or is mostly lost to rounding."""
    reports_distance: bool = False
    precious: bool = False
    """The result was trained, and cannot be recomputed."""
    out: PathLike | None = None

    def base(self, name: str) -> Tensor:
        """The target's tensor that an update is added to."""
        return self.target.tensors[self.baggage.untied.get(name, name)]
