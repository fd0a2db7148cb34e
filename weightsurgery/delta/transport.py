"""The methods that move one layer's update from its source matrix to its target matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from weightsurgery.delta.dense import corrected
from weightsurgery.delta.layer import Layer
from weightsurgery.delta.update import Moved, Update
from weightsurgery.tensors.tensor import is_matrix, matrix_shape


@dataclass(frozen=True)
class Transport:
    rotate: Callable[[Update, Layer], Moved] | None = None
    """None for plain addition."""
    changes_square_layers: bool = False
    """Teleporting does not: both bases are complete there, so U_T Uᵀ_T = I."""
    factorizations: int = 1
    """How many it holds for a layer at once."""
    keeps_bands: bool = False
    """Whether a band of the source arrives as a band of the target."""

    def is_addition(self, layer: Layer) -> bool:
        """Whether it leaves every update of this layer as it is."""
        if self.rotate is None or not is_matrix(layer.source.shape):
            return True
        rows, columns = matrix_shape(layer.source.shape)
        return (rows == columns and not self.changes_square_layers) or layer.identical

    def move(self, update: Update, layer: Layer) -> Moved:
        if self.rotate is None or self.is_addition(layer):
            return update.decoded(layer)
        return self.rotate(update, layer)


def _reuse_coefficients(update: Update, layer: Layer) -> Moved:
    """Eq. 12: the same coefficients on the target's singular vectors, each pair signed like the source's."""
    source, target = layer.source_basis, layer.target_basis
    plain = update.decoded(layer).update
    if not (source.distinct and target.distinct):
        return Moved(plain, unrotated=True)
    core = update.coefficients(layer)
    flipped = layer.signs[:, None] * core * layer.signs
    # Adding the difference carries whatever lies outside the source's spaces unchanged.
    moved = corrected(plain, source.expanded(-core, target.expanded(flipped)))
    return replace(moved, compact=partial(update.with_coefficients, layer, flipped))


ADDITION = Transport()
PROCRUSTES = Transport(lambda update, layer: update.teleported(layer, project=False))
PROJECTION = Transport(lambda update, layer: update.teleported(layer, project=True))
SPECTRAL = Transport(_reuse_coefficients, changes_square_layers=True, factorizations=2, keeps_bands=True)

ALIGNMENTS = {"procrustes": PROCRUSTES, "project": PROJECTION}
"""By the values of `--align`."""
SPACES = {"spectral": SPECTRAL, "weight": ADDITION}
"""By the values of `--space`."""
