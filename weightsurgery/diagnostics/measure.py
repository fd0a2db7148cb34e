"""The figures for one tensor, one pair of tensors, and the residuals' updates to them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np

from weightsurgery.delta.band import Band
from weightsurgery.delta.delta import WeightDelta
from weightsurgery.delta.layer import Layer
from weightsurgery.delta.transport import PROCRUSTES, SPECTRAL
from weightsurgery.delta.update import Update
from weightsurgery.diagnostics.report import Effect, LayerReport, Spectrum, Status
from weightsurgery.linalg import bands
from weightsurgery.linalg.arrays import Put, energy, to_numpy
from weightsurgery.linalg.subspaces import Leading, leading, principal_cosines
from weightsurgery.linalg.svd import RANK_TOLERANCE
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.matrices import energy_of, upright
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor, is_matrix
from weightsurgery.tensors.views import Scaled

Products = dict[tuple[str, str], Values]
"""For each pair of residuals, over one tensor: 1, a·b and |a|·|b|."""

# Singular values this close, as a share of the largest, swap their vectors under the slightest training.
NEAR = 1e-5
_IMAGE = 64


def _status_and_unit(tensor: Tensor) -> tuple[Status, float]:
    """Also a unit in which its squares stay inside float64's range: 1, or a power of two near its largest value."""
    ranges = np.array([(block.min(), block.max()) for block in tensor.blocks()] or [(0, 1)])
    low, high = float(ranges.min()), float(ranges.max())
    if not math.isfinite(low) or not math.isfinite(high):
        return "nan", 1.0
    exponent = math.frexp(max(-low, high))[1]
    unit = 1.0 if abs(exponent) < 200 else 2.0 ** min(max(exponent, -1000), 1000)
    return "zero" if low == high == 0 else "constant" if low == high and tensor.size > 1 else "ok", unit


def _describe(tensor: Tensor, top: int, put: Put) -> tuple[Spectrum, Leading | None]:
    status, unit = _status_and_unit(tensor)
    if status == "nan":
        return Spectrum(status), None
    tensor = tensor if unit == 1 else Scaled(tensor, 1 / unit)
    norm = unit * math.sqrt(energy_of(tensor))
    if norm == math.inf:
        return Spectrum("nan"), None
    if status == "zero" or not is_matrix(tensor.shape):
        return Spectrum(status, norm), None
    found = leading(upright(tensor, put), top)
    s = to_numpy(found.s)
    present = s[s > RANK_TOLERANCE * s[0]]
    shares, close = present / present.sum(), -np.diff(present) < NEAR * s[0]
    spectrum = Spectrum(
        status,
        norm=unit * float(np.linalg.norm(s)),
        rank=present.size,
        effective_rank=math.exp(-float(shares @ np.log(shares))),
        stable_rank=float(np.sum((s / s[0]) ** 2)),
        condition_number=float(s[0] / s[-1]) if present.size == s.size else None,
        near_repeated=int(np.sum(np.append(close, False) | np.append(False, close))),
        singular_values=unit * s,
    )
    return spectrum, found


def single(name: str, tensor: Tensor, put: Put) -> LayerReport:
    spectrum, _ = _describe(tensor, 0, put)
    return LayerReport(name, tensor.shape, spectrum.status, spectrum)


def _drift_and_cosine(source: Tensor, target: Tensor, old_norm: float, new_norm: float) -> tuple[float, float]:
    """‖B − A‖ / ‖A‖ and ⟨A, B⟩ / ‖A‖‖B‖. Values are divided before they are multiplied, so nothing overflows."""
    unit, moved, product = max(old_norm, new_norm), 0.0, 0.0
    for blocks in zip(source.blocks(), target.blocks(), strict=True):
        old, new = (block.astype(np.float64, copy=False) for block in blocks)
        moved += energy(new / unit - old / unit)
        product += float((old / old_norm) @ (new / new_norm))
    return math.sqrt(moved) * (unit / old_norm), min(1.0, max(-1.0, product))


def pair(name: str, source: Tensor, target: Tensor, top: int, put: Put) -> LayerReport:
    before, old = _describe(source, top, put)
    same = source.dtype == target.dtype and same_values(source, target)
    after, new = (before, old) if same else _describe(target, top, put)
    order: list[Status] = ["ok", "constant", "zero", "nan"]
    report = LayerReport(name, source.shape, max(before.status, after.status, key=order.index), before, after)
    if before.norm is None or after.norm is None:
        return report
    if not before.norm or not after.norm:
        return replace(report, drift=1.0 if before.norm else None if after.norm else 0.0)
    drift, cosine = (0.0, 1.0) if same else _drift_and_cosine(source, target, before.norm, after.norm)
    report = replace(report, drift=drift if drift < math.inf else None, cosine=cosine)
    if old is None or new is None or before.singular_values is None or after.singular_values is None:
        return report
    count = min(old.u.shape[1], new.u.shape[1])
    cross = new.u[:, :count].T @ old.u[:, :count]
    cosines = [to_numpy(principal_cosines(each)) for each in (cross, new.v[:, :count].T @ old.v[:, :count])]
    left, right = (np.degrees(np.arccos(np.ones(count) if same else each)) for each in cosines)
    return replace(
        report,
        max_angle_deg=float(left[-1]),
        right_max_angle_deg=float(right[-1]),
        procrustes_error=0.0 if same else math.sqrt(2 - 2 * float(cosines[0].mean())),
        spectrum_change=math.hypot(*(after.singular_values - before.singular_values)) / before.norm,
        angles_deg=left,
        right_angles_deg=right,
        alignment=np.abs(to_numpy(cross)[:_IMAGE, :_IMAGE]).astype(np.float32),
    )


def effects(entries: Mapping[str, WeightDelta], put: Put) -> tuple[tuple[Effect, ...], Products]:
    """For the residuals, by name, that update one tensor."""
    first = next(iter(entries.values()))
    layer = Layer(first.source, first.target, put)
    updates = {name: entry.update for name, entry in entries.items() if entry.update}
    plain = {name: update.decoded(layer).update for name, update in updates.items()}
    products = {pair: np.array([1.0, 0, 0]) for pair in combinations(plain, 2)}
    if products:
        for blocks in zip(*(update.blocks() for update in plain.values()), strict=True):
            for total, (a, b) in zip(products.values(), combinations(blocks, 2), strict=True):
                total[1:] += a @ b, np.abs(a) @ np.abs(b)
    return tuple(_effect(name, update, layer, plain[name]) for name, update in updates.items()), products


def _effect(name: str, update: Update, layer: Layer, plain: Tensor) -> Effect:
    total = energy_of(plain)
    if not (is_matrix(layer.source.shape) and 0 < total < math.inf):
        return Effect(name, math.sqrt(total), None, None, 0.0, 0.0)
    reused, basis = SPECTRAL.move(update, layer).departure, layer.target_basis
    teleported = PROCRUSTES.move(update, layer)
    present = basis.s > RANK_TOLERANCE * basis.s[0]
    before, after = (basis.coefficients(layer.tall(each)) for each in (plain, teleported.update))
    banded = bands.from_matrix(after, update.off_diag if isinstance(update, Band) else 2)
    return Effect(
        name,
        math.sqrt(total),
        inside_target=min(1.0, energy(before[present][:, present]) / total),
        band_after_teleport=min(1.0, energy(banded) / (total - teleported.shrinkage)) if basis.distinct else None,
        teleport_vs_addition=math.sqrt(teleported.departure / total),
        paramdelta_vs_addition=math.sqrt(reused / total),
    )
