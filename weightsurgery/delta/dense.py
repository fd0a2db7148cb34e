"""Updates that have a value for every element."""

import numpy as np

from weightsurgery.delta.layer import Layer
from weightsurgery.delta.update import Moved, Update
from weightsurgery.errors import SurgeryError
from weightsurgery.linalg.arrays import Array, energy, to_numpy
from weightsurgery.tensors import precision
from weightsurgery.tensors.matrices import as_tensor
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor, spans
from weightsurgery.tensors.views import Scaled, View


class Dense(Update):
    """Any tensor as an update: a stored one, or a view such as tuned − source."""

    kind = "dense"

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.label, precision.working(tensor.dtype), tensor.shape)
        self.tensor = tensor

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (self.tensor,)

    @property
    def unwrapped(self) -> Tensor:
        return self.tensor

    def values(self, start: int, stop: int) -> Values:
        return self.tensor.values(start, stop)

    def shared(self) -> Values:
        return self.tensor.shared()

    def restore(self, result: Values, start: int, stop: int) -> None:
        self.tensor.restore(result, start, stop)

    def scaled(self, factor: float) -> Update:
        return self if factor == 1 else Dense(Scaled(self.tensor, factor))

    def teleported(self, layer: Layer, *, project: bool) -> Moved:
        alignment = layer.alignment(project=project)
        return corrected(self, alignment.source.tall.restored(alignment.correction(layer.tall(self))))


def corrected(update: Tensor, correction: Array) -> Moved:
    """update + correction, in the memory of the correction."""
    values, shrinkage, departure = to_numpy(correction).reshape(-1), 0.0, 0.0
    for start, stop in spans(0, update.size):
        block, plain = values[start:stop], update.values(start, stop)
        departure += energy(block)
        block += plain
        shrinkage += energy(plain) - energy(block)
    return Moved(Dense(as_tensor(values, update)), shrinkage, departure)


class WithExactValues(View):
    """A stored difference, with the tuned values at the few places where source + difference rounds to others."""

    def __init__(self, difference: Tensor, places: Tensor, exact: Tensor) -> None:
        super().__init__(difference)
        self._places, self._exact = places, exact

    def values(self, start: int, stop: int) -> Values:
        return self.read(0, start, stop)

    def _count_below(self, place: int) -> int:
        low, high = 0, self._places.size
        while high - low > 4096:  # A search on disk keeps memory constant.
            middle = (low + high) // 2
            low, high = (middle, high) if self._places.raw(middle, middle + 1)[0] < place else (low, middle)
        return low + int(np.searchsorted(self._places.raw(low, high), place))

    def restore(self, result: Values, start: int, stop: int) -> None:
        low = self._count_below(start)
        high = max(low, self._count_below(stop))
        places = self._places.raw(low, high) - start
        if places.size and not 0 <= places.min() <= places.max() < result.size:
            raise SurgeryError(f"{self.label} is corrupt: its exact values are out of order. Extract it again.")
        result[places] = self._exact.values(low, high)
