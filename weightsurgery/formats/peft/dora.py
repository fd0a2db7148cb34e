"""DoRA's update, which depends on the weight that it is applied to."""

import threading

import numpy as np

from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import BLOCK, Tensor, spans
from weightsurgery.tensors.views import View, by_rows


class Dora(View):
    """Dora(source, update, magnitude) is m · (W + BA) / ‖W + BA‖ − W, with one norm per output feature."""

    def __init__(self, source: Tensor, update: Tensor, magnitude: Tensor, *, by_column: bool) -> None:
        super().__init__(source, update, magnitude)
        self._width, self._by_column = source.size // source.shape[0], by_column
        self._factors: Values | None = None
        self._lock = threading.Lock()

    def _source_and_sum(self, first: int, last: int) -> tuple[Values, Values]:
        source, update = (self.read(part, first * self._width, last * self._width) for part in (0, 1))
        return source.reshape(-1, self._width), (source + update).reshape(-1, self._width)

    def _scales(self) -> Values:
        with self._lock:
            if self._factors is None:
                ranges = spans(0, self.shape[0], max(1, BLOCK // self._width))
                panels = (self._source_and_sum(*span)[1] for span in ranges)
                squares = [np.square(panel, dtype=np.float64).sum(0 if self._by_column else 1) for panel in panels]
                norms = np.sqrt(sum(squares) if self._by_column else np.concatenate(squares))
                self._factors = self.parts[2].shared() / norms
            return self._factors

    def _rows(self, first: int, last: int) -> Values:
        source, merged = self._source_and_sum(first, last)
        scales = self._scales() if self._by_column else self._scales()[first:last, None]
        return (merged * scales - source).astype(source.dtype)  # type: ignore[no-any-return]

    def values(self, start: int, stop: int) -> Values:
        return by_rows(self._rows, self._width, start, stop)
