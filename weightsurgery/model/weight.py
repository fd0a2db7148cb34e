"""A weight: one tensor of a model as the mathematics sees it, whatever pieces it is stored in."""

from enum import Enum, auto

from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rearrange import leaves
from weightsurgery.tensors.tensor import Tensor, is_matrix


class Role(Enum):
    MATRIX = auto()
    """A linear or convolution layer's weight."""
    VECTOR = auto()
    """Values without the structure of a matrix: a bias, a norm's gain, a mask, a complex tensor."""
    TOKEN_TABLE = auto()
    """One row for each token: an embedding, an output head or its bias."""
    LABELLED_HEAD = auto()
    """One row for each of the config's labels."""
    VARIANCE = auto()
    """BatchNorm's running variance, which must stay positive."""
    CONSTANT = auto()
    """What follows from the config, and no fine-tune changes: counters, indices, causal masks, RoPE tables."""


class Weight(Tensor):
    """A tensor with its name and role.

    `stored_as` names the stored tensor that holds it, alone or fused with others. `tied_to` names the weight that
    this one is only another name for. `transposed` marks an expert's matrix that is stored as (inputs, outputs).
    """

    def __init__(
        self,
        name: str,
        tensor: Tensor,
        role: Role,
        *,
        stored_as: str | None = None,
        tied_to: str | None = None,
        transposed: bool = False,
        is_complex: bool = False,
    ) -> None:
        self.name, self.tensor, self.role, self.stored_as = name, tensor, role, stored_as or name
        self.tied_to, self.transposed, self.is_complex = tied_to, transposed, is_complex
        self.label = f"{name}, a part of {tensor.label}" if self.is_part else tensor.label
        self.dtype, self.shape, self.size = tensor.dtype, tensor.shape, tensor.size

    @property
    def is_part(self) -> bool:
        """Whether it is one of several in a fused tensor."""
        return self.stored_as != self.name

    @property
    def is_trainable(self) -> bool:
        return self.role is not Role.CONSTANT

    @property
    def is_matrix(self) -> bool:
        """Whether it has singular vectors, and so can be rotated or factored."""
        return self.role in (Role.MATRIX, Role.TOKEN_TABLE, Role.LABELLED_HEAD) and is_matrix(self.shape)

    @property
    def is_embedding(self) -> bool:
        """Whether it is a token table that could be tied to another: an embedding or an output head."""
        return self.role is Role.TOKEN_TABLE and len(self.shape) == 2 and self.is_matrix

    @property
    def root(self) -> str:
        """The name that all of its tie group goes by."""
        return self.tied_to or self.name

    def alias(self, name: str, stored_as: str) -> "Weight":
        return Weight(
            name,
            self.tensor,
            self.role,
            stored_as=stored_as,
            tied_to=self.root,
            transposed=self.transposed,
            is_complex=self.is_complex,
        )

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (self.tensor,)

    def values(self, start: int, stop: int) -> Values:
        return self.tensor.values(start, stop)

    def raw(self, start: int, stop: int) -> Values:
        return self.tensor.raw(start, stop)

    def shared(self) -> Values:
        return self.tensor.shared()

    def file_range(self) -> tuple[OpenFile, int] | None:
        return self.tensor.file_range()


def weights_in(view: Tensor) -> list[Weight]:
    """The weights that a view arranges."""
    return [leaf for leaf in leaves(view) if isinstance(leaf, Weight)]
