"""Updates that are planned now and computed later, and the place where that happens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from weightsurgery.delta.layer import Layer
from weightsurgery.delta.update import Update
from weightsurgery.engine.cost import Cost, total
from weightsurgery.engine.stream import Tally
from weightsurgery.linalg.arrays import Put
from weightsurgery.tensors.tensor import Tensor


class Workspace:
    """Where one layer's linear algebra is done. Plans that run together share its factorizations."""

    def __init__(self, put: Put) -> None:
        self.put = put
        self._layers: dict[tuple[str, str], Layer] = {}

    def layer(self, source: Tensor, target: Tensor) -> Layer:
        return self._layers.setdefault((source.label, target.label), Layer(source, target, self.put))


@dataclass(frozen=True)
class Outcome:
    """A computed update, with the figures of its making."""

    update: Update
    tally: Tally = field(default_factory=Tally)
    compact: Callable[[], Update | None] | None = None
    """Makes a smaller form of the same update for a residual file, if there is one."""


@dataclass(frozen=True)
class PlannedUpdate:
    compute: Callable[[Workspace], Outcome]
    cost: Cost
    ready: Update | None = None
    """The update, if it needs no work first: any block of it can then be read at once, by any thread."""

    @classmethod
    def of(cls, update: Update) -> "PlannedUpdate":
        return cls(lambda _: Outcome(update), Cost(), update)

    @classmethod
    def viewing(cls, parts: Sequence["PlannedUpdate"], view: Callable[[list[Update]], Update]) -> "PlannedUpdate":
        """A view over several updates, which is ready if they all are."""
        ready = [part.ready for part in parts if part.ready]
        if len(ready) == len(parts):
            return cls.of(view(ready))
        return cls.after(parts, lambda updates, _: Outcome(view(updates)), Cost())

    @classmethod
    def after(
        cls, parts: Sequence["PlannedUpdate"], work: Callable[[list[Update], Workspace], Outcome], cost: Cost
    ) -> "PlannedUpdate":
        """The result of work on several updates. `cost` is that work's own."""

        def compute(workspace: Workspace) -> Outcome:
            earlier = [part.compute(workspace) for part in parts]
            outcome = work([each.update for each in earlier], workspace)
            return Outcome(outcome.update, sum((each.tally for each in earlier), outcome.tally), outcome.compact)

        return cls(compute, total(part.cost for part in parts) + cost)
