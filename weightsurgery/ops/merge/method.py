"""What a merge method is. Each module of `methods` lists its own as `METHODS`."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from weightsurgery.delta.delta import WeightDelta
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.delta.update import Update
from weightsurgery.errors import SurgeryError, nearest
from weightsurgery.linalg.arrays import Put, stay
from weightsurgery.ops.merge import methods
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Weighted, Zeros


@dataclass(frozen=True)
class Merge:
    """One weight's merge, with the recipe's parameters worked out for it."""

    name: str
    base: Tensor
    shared: Mapping[str, float]
    own: Sequence[Mapping[str, float]]
    """Each input's parameters."""
    seeds: tuple[int, int]
    """The recipe's and the weight's."""
    is_layer: bool
    """Whether it is a layer's matrix, and no vector or token table."""
    entries: Sequence[WeightDelta | None] = ()
    """Each input's update as it came, with the source that it was made on; None if it has none."""
    scale: float = 1
    """The factor that each update has been multiplied by since."""
    put: Put = stay
    """Moves values to the device for linear algebra."""

    @property
    def weights(self) -> list[float]:
        """Each input's `weight`, or 1."""
        return [each.get("weight", 1.0) for each in self.own]

    @property
    def normalised_weights(self) -> list[float]:
        """The same over their sum, if `normalize` is on and there is a sum."""
        total = sum(self.weights)
        return (
            [weight / total for weight in self.weights]
            if self.shared["normalize"] and abs(total) >= 1e-8
            else self.weights
        )


@dataclass(frozen=True)
class MergeMethod:
    name: str
    combine: Callable[[Merge, Sequence[Tensor]], Tensor]
    """From each input's update of one weight, the update to add to the base. An unchanged weight's is `Zeros`."""
    parameters: Mapping[str, float]
    """With their defaults."""
    own_parameters: tuple[str, ...] = ("weight",)
    """Those that each input may have its own value of."""
    switches: tuple[str, ...] = ()
    """Those that are true or false."""
    fractions: tuple[str, ...] = ()
    """Those that lie between 0 and 1."""
    shares: Callable[[Merge], Sequence[float]] = lambda merge: merge.weights
    """How much each input counts. It decides the average of tensors that several inputs add."""
    interpolates: bool = False
    """It mixes whole models, so it needs no base, and a base that is listed counts as one of them."""
    inputs: tuple[int, int | None] = (1, None)
    """The fewest and the most that it takes."""
    streams: bool = False
    """`combine` reads no values, and only builds a view."""
    factorises: bool = False
    """`combine` decomposes each input's update of a layer."""
    scales_base: Callable[[Merge], bool] = lambda _: False
    """Whether it changes a weight even if no input does."""

    @property
    def takes_a_pair(self) -> bool:
        return self.inputs == (2, 2)


@cache
def all_methods() -> dict[str, MergeMethod]:
    names = (each.name for each in pkgutil.iter_modules(methods.__path__))
    modules = (importlib.import_module(f"{methods.__name__}.{name}") for name in names)
    return {method.name: method for module in modules for method in module.METHODS}


def method_named(name: object) -> MergeMethod:
    known, spelt = all_methods(), str(name).strip().lower().replace("-", "_")
    if spelt not in known:
        raise SurgeryError(
            f"The merge method {name!r} is not supported. The nearest is {nearest(spelt, known, 1)}; "
            f"all are: {', '.join(known)}."
        )
    return known[spelt]


def weighted_sum(parts: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Σ wᵢ xᵢ. A sum of adapters stays low-rank."""
    terms = [
        (part, weight) for part, weight in zip(parts, weights, strict=True) if weight and not isinstance(part, Zeros)
    ]
    if not terms:
        return Zeros(parts[0])
    factored = [part.factors.scaled(weight) for part, weight in terms if isinstance(part, Update) and part.factors]
    if len(factored) == len(terms):
        return LowRank.sum(factored)
    return Weighted([part for part, _ in terms], [weight for _, weight in terms])
