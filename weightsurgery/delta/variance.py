"""Moves BatchNorm's running variances."""

import numpy as np

from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import View


class VarianceUpdate(View):
    """VarianceUpdate(target, source, update, scale) moves a variance by the fine-tune's ratio, so it stays positive."""

    def __init__(self, target: Tensor, source: Tensor, update: Tensor, scale: float) -> None:
        super().__init__(target, source, update)
        self.dtype, self._scale = "F64", scale

    def values(self, start: int, stop: int) -> Values:
        target, source, update = (self.read(part, start, stop) for part in range(3))
        tuned = source + update
        self.parts[2].restore(tuned, start, stop)
        # A dead channel has no ratio: it is added to, and stops at zero.
        alive = (source > 0) & (tuned > 0)
        ratio = np.divide(tuned, source, out=np.ones_like(source), where=alive)
        return np.where(alive, target * (ratio**self._scale - 1), np.maximum(self._scale * update, -target))

    def restore(self, result: Values, start: int, stop: int) -> None:
        if self._scale == 1:
            self.parts[2].restore(result, start, stop)
