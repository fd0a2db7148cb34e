"""Tells a low-rank matrix from the noise on it, given the variance of each entry's noise."""

import math
from dataclasses import dataclass, replace

import numpy as np

from weightsurgery.linalg.arrays import Array, double, empty, namespace, to_numpy
from weightsurgery.linalg.panels import Panels, Rows
from weightsurgery.linalg.svd import spectrum_of_gram

# No row or column counts as less noisy than this share of the mean, so that none is scaled without bound.
_QUIETEST = 1e-4
# A spectrum runs on through the noise's edge if the values just above the edge number this share of those below.
_CROWDED = 0.05


@dataclass(frozen=True)
class Signal:
    """matrix · analysis · synthesis is the matrix without its noise; (k, r), (r, k)."""

    analysis: Array
    synthesis: Array
    noise_level: float
    """The energy that this leaves out, as a share of what the variances predict."""


def low_rank_signal(tall: Panels, variance: Panels) -> Signal | None:
    """The directions that stand clear of the noise; None if the matrix is not a low-rank one with such noise on it.

    Rows and columns are first scaled so that the noise has a variance of about 1 throughout. That keeps the rank,
    and stops a few noisy rows from hiding the weak directions of all others.
    """
    prototype = double(empty(tall.prototype))
    xp, (m, k), variance = namespace(prototype), tall.shape, variance.cast(prototype)
    of_columns = sum(xp.sum(panel, axis=0) for panel in variance) / m
    if not 0 < (mean := float(xp.mean(of_columns))) < math.inf:
        return None
    of_columns = xp.clip(of_columns, _QUIETEST * mean, None)
    of_rows, column_sums = [], xp.zeros_like(of_columns)
    for panel in variance:
        relative = panel / of_columns
        of_rows.append(xp.clip(xp.mean(relative, axis=1, keepdims=True), _QUIETEST, None))
        column_sums += xp.sum(relative / of_rows[-1], axis=0)
    deviations = xp.sqrt(of_columns)
    gram = _rows_divided(tall.cast(prototype), xp.sqrt(xp.concat(of_rows))).inner() / deviations / deviations[:, None]
    squares = np.clip(to_numpy(xp.linalg.eigvalsh(gram))[::-1], 0, None)
    rank = _rank_above_noise(np.sqrt(squares), m, float(xp.max(column_sums)) / m)
    if rank is None:
        return None
    v = spectrum_of_gram(gram)[1][:, :rank]
    level = float(squares[rank:].sum()) / ((m - rank) * (k - rank))
    return Signal(v / deviations[:, None], v.T * deviations, level)


def _rows_divided(tall: Panels, divisors: Array) -> Panels:
    def start() -> Rows:
        rows = tall.open()
        return lambda span: rows(span) / divisors[span]

    return replace(tall, open=start, direct=False)


def _rank_above_noise(s: Array, m: int, noisiest_column: float) -> int | None:
    """How many singular values of an (m, k) matrix stand clear of noise of variance 1; None if they do not part so.

    Beside r directions of signal, the noise fills an (m − r, k − r) matrix, whose norm is about √(m − r) + √(k − r).
    A full-rank matrix also has values below that edge, but they are signal: its spectrum runs on through the edge.
    """
    k, ranks = len(s), np.arange(len(s))
    # The largest singular value of noise fluctuates by about k^(−2/3) of itself.
    margin = 1.03 + 1.5 * (k - ranks) ** (-2 / 3)
    edges = margin * (np.sqrt(noisiest_column * (m - ranks)) + np.sqrt(k - ranks))
    rank = int(np.argmax(s <= edges))
    if rank == 0:  # All of it lies above the noise, or none of it does.
        return None
    below = k - rank
    # Few values lie far apart by chance, so it takes a wider gap above them to show that they differ in kind.
    just_above = np.count_nonzero(s[:rank] < (1.2 + 4 / below) * edges[rank])
    return None if just_above > _CROWDED * below else rank
