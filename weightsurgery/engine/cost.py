"""What one tensor's linear algebra takes, roughly: enough to bound memory, share work out and choose a device."""

from collections.abc import Iterable
from dataclasses import dataclass

from weightsurgery.tensors.tensor import Shaped, is_matrix, matrix_shape


@dataclass(frozen=True)
class Cost:
    memory: int = 0
    """Bytes at the peak."""
    operations: float = 0.0
    """Floating-point operations that a GPU could take over."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.memory + other.memory, self.operations + other.operations)


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def factoring(tensor: Shaped, times: int = 1) -> Cost:
    """Of an SVD or an alignment: a few float32 copies of the (m, k) matrix, and several k × k ones in float64."""
    if not is_matrix(tensor.shape):
        return Cost()
    k, m = sorted(matrix_shape(tensor.shape))
    return Cost(times * (16 * m * k + 48 * k * k), times * (12.0 * m * k * k + 40.0 * k**3))


def sketching(tensor: Shaped, rank: int) -> Cost:
    """Of finding so many leading directions by iteration."""
    rows, columns = matrix_shape(tensor.shape)
    return Cost(8 * rows * columns, 40.0 * rows * columns * (rank + 16))
