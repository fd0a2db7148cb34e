"""An update to one weight. Each kind, dense, low-rank or band, is a subclass in a file of its own."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from weightsurgery.delta.layer import Layer
from weightsurgery.linalg.arrays import Array
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.matrices import energy_of
from weightsurgery.tensors.tensor import Tensor

if TYPE_CHECKING:
    from weightsurgery.delta.low_rank import LowRank


@dataclass(frozen=True)
class Moved:
    """An update τ after a method has moved it, with how that changed it."""

    update: "Update"
    shrinkage: float = 0.0
    """‖τ‖² − ‖update‖²."""
    departure: float = 0.0
    """‖update − τ‖²."""
    compact: Callable[[], "Update | None"] | None = None
    """Makes the same update in a smaller form for the target, if it has one."""
    unrotated: bool = False
    """The method needed singular vectors that this layer does not determine, so τ was left as it is."""


class Update(Tensor):
    """What a fine-tune adds to one weight. As a tensor it gives those values, whatever form holds them."""

    kind: ClassVar[str]
    """What residual files and `inspect` call it."""
    streams: ClassVar[bool] = True
    """Whether a block of its values comes cheaply, without work on the whole layer."""

    @abstractmethod
    def scaled(self, factor: float) -> "Update":
        """factor · self, of the same kind."""

    @abstractmethod
    def teleported(self, layer: Layer, *, project: bool) -> Moved:
        """By ABRA's Algorithm 1, or with `project` its eq. 9, on a layer that is not square."""

    def decoded(self, layer: Layer) -> Moved:
        """The same update in a form that streams."""
        return Moved(self)

    def coefficients(self, layer: Layer) -> Array:
        """Uᵀ · self · V in the source's singular basis; (k, k)."""
        return layer.source_basis.coefficients(layer.tall(self))

    def with_coefficients(self, layer: Layer, core: Array) -> "Update | None":
        """An update of this kind with these coefficients in the target's basis, if that is smaller than a dense one."""
        return None

    def on(self, source: Tensor) -> "Update":
        """The update, once the source's tensor is known."""
        return self

    def without_layer(self) -> "Update":
        """The update without an adapter's name for its layer, which does not hold for a model with other names."""
        return self

    def was_made_for(self, source: Tensor) -> bool:
        """False if the update itself shows that it belongs to another tensor."""
        return True

    def same_as(self, other: "Update") -> bool:
        return other.streams and same_values(self, other)

    @property
    def factors(self) -> "LowRank | None":
        """The update as two factors, if it is held so."""
        return None

    @property
    def unwrapped(self) -> Tensor:
        """The tensor to rearrange in its place. A view over other updates then comes apart into those again."""
        return self

    @property
    def stored_size(self) -> int:
        """How many values hold it."""
        return self.size

    def energy(self) -> float:
        """The squared norm."""
        return energy_of(self)
