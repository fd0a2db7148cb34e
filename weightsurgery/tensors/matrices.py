"""Tensors as the operands of linear algebra, and its results as tensors."""

from weightsurgery.linalg.arrays import Array, Put, energy, stay, to_numpy
from weightsurgery.linalg.panels import PANEL_SIZE, Panels, Rows
from weightsurgery.tensors.tensor import MemoryTensor, Shaped, Tensor, matrix_shape


def upright(tensor: Tensor, put: Put = stay) -> Panels:
    """The tensor's matrix, or its transpose if it is wide. A large one is read again on each pass."""
    if tensor.size <= PANEL_SIZE:
        return Panels.upright(put(tensor.matrix()))
    (rows, columns), like = matrix_shape(tensor.shape), put(tensor.values(0, 0))

    def by_rows() -> Rows:
        return lambda span: put(tensor.matrix(span))

    def by_columns() -> Rows:  # Columns do not lie together in a file, so a pass holds the whole of a wide matrix.
        return put(tensor.matrix()).T.__getitem__  # type: ignore[no-any-return]

    if rows < columns:
        return Panels((columns, rows), like, by_columns, turned=True, direct=True)
    return Panels((rows, columns), like, by_rows, direct=True)


def as_tensor(matrix: Array, like: Shaped) -> Tensor:
    """A computed matrix as a tensor with the label and shape of `like`."""
    return MemoryTensor(like.label, to_numpy(matrix).reshape(like.shape))


def energy_of(tensor: Tensor) -> float:
    """The squared norm."""
    return sum(map(energy, tensor.blocks()), 0.0)
