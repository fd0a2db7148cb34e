"""Orthogonal Procrustes between two layers' column spaces, which is all that teleportation needs.

For tall matrices S and T with orthonormal bases Q_S and Q_T, ABRA's Algorithm 1 adds to T

    τ + (Q_T polar(Q_Tᵀ Q_S) − Q_S) Q_Sᵀ τ

whichever bases are chosen, so Cholesky factors can stand in for both SVDs. Without `polar` it is eq. 9.
"""

from dataclasses import dataclass

from weightsurgery.linalg.arrays import Array, double, empty, energy, identity, namespace
from weightsurgery.linalg.frames import Frame, cholesky_frame, largest_eigenvalue, singular_frame
from weightsurgery.linalg.panels import Panels, gram, multiply
from weightsurgery.linalg.svd import RANK_TOLERANCE, present_spectrum


@dataclass(frozen=True)
class Alignment:
    """The map x ↦ x + (Q_T · rotation − Q_S · paired) Q_Sᵀ x."""

    source: Frame
    target: Frame
    rotation: Array
    paired: Array | None = None
    """Projects onto the source's directions that have a partner in the target; None if all do."""

    def correction(self, columns: Panels) -> Array:
        """What teleportation adds to each column, beyond plain addition; (m, p) -> (m, p)."""
        inside = self.source.coordinates(columns)
        change = self.target.combined(multiply(self.rotation, inside), columns.prototype)
        return self.source.combined(-(inside if self.paired is None else self.paired @ inside), change, change)


@dataclass(frozen=True)
class RotatedBasis:
    """An orthonormal basis U of the source's column space, teleported: Q_T · rotation."""

    target: Frame
    cross: Array
    """Q_Tᵀ U."""
    rotation: Array


def align(source: Panels, target: Panels, *, project: bool = False) -> Alignment:
    """The alignment of two tall (m, k) matrices, by the cheapest route that is accurate for them."""
    for prototype in _precisions(source, target):
        if (old := cholesky_frame(source, prototype)) and (new := cholesky_frame(target, prototype)):
            rotation = _rotation(multiply(new.coordinates(source), old.whitener), project)
            if rotation is not None:
                return Alignment(old, new, rotation)
    return _through_svd(singular_frame(source), singular_frame(target), project)


def rotate_basis(basis: Panels, target: Panels, *, project: bool = False) -> RotatedBasis | None:
    """Cheaper than `align`, given an orthonormal basis of the source; None if only `align` is accurate."""
    for prototype in _precisions(basis, target):
        if frame := cholesky_frame(target, prototype):
            cross = frame.coordinates(basis)
            if (rotation := _rotation(cross, project)) is not None:
                return RotatedBasis(frame, cross, rotation)
    return None


def nearest_orthogonal(matrix: Array) -> Array:
    """argmin ‖Q − matrix‖ over Q with orthonormal columns or rows. Directions that the matrix lacks are left out."""
    tall = Panels.upright(matrix)
    s, v = present_spectrum(tall)
    return tall.restored(tall.times(multiply(v / s, v.T)))


def _precisions(source: Panels, target: Panels) -> list[Array]:
    """An array of each dtype to try, in order."""
    prototype = empty(source.prototype)
    return (
        [prototype, double(prototype)]
        if prototype.dtype == target.prototype.dtype == namespace(prototype).float32
        else [double(prototype)]
    )


def _through_svd(source: Frame, target: Frame, project: bool) -> Alignment:
    """The route for any rank and condition. Source directions without a partner in the target stay as they are."""
    xp = namespace(source.whitener)
    # Whitening each panel first keeps the error at ε·κ; whitening the product would square that.
    panels = zip(source.tall.cast(source.whitener), target.tall.cast(target.whitener), strict=True)
    cross: Array = sum(multiply(new, target.whitener).T @ multiply(old, source.whitener) for old, new in panels)
    if 0 in cross.shape:
        return Alignment(source, target, cross, 0 * identity(cross))
    u, cosines, vt = xp.linalg.svd(cross, full_matrices=False)
    if project:
        return Alignment(source, target, cross, vt.T @ vt)
    paired = int(xp.sum(cosines > RANK_TOLERANCE))
    return Alignment(source, target, u[:, :paired] @ vt[:paired], vt[:paired].T @ vt[:paired])


def _rotation(cross: Array, project: bool) -> Array | None:
    """polar(cross) by the quintic Newton–Schulz iteration, or None if the spaces are too far apart for this dtype.

    The singular values of `cross` are cosines, so it converges unscaled. A cosine c takes about log₁.₉(1/c) + 2
    steps and magnifies rounding by 1/c, so the limit on steps is also the limit on error.
    """
    if project:
        return cross
    single = cross.dtype == namespace(cross).float32
    for _ in range(6 if single else 15):
        defect = identity(cross) - gram(cross)
        step = gram(defect)
        # This step leaves an error of a third of the defect's cube.
        last = energy(step) < 1e-3 and largest_eigenvalue(defect.__matmul__, defect) < (0.02 if single else 0.002)
        step *= 0.75
        step += defect
        step *= 0.5
        cross = cross + multiply(cross, step)
        if last:
            return cross
    return None
