"""Where output tensors go. Their places are fixed first, so any thread can write any part."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from weightsurgery.tensors.precision import STORAGE, Values
from weightsurgery.tensors.tensor import Shape, Tensor, spans


class Slot(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * STORAGE[self.dtype].itemsize


class Writer(ABC):
    """Takes the tensors of one output, in storage form."""

    def __init__(self, slots: Mapping[str, Slot], metadata: Mapping[str, str]) -> None:
        self.slots, self.metadata = dict(slots), dict(metadata)

    @abstractmethod
    def write(self, name: str, at: int, raw: Values) -> None:
        """Fill a slot from its byte `at` on."""

    @abstractmethod
    def append(self, name: str, slot: Slot) -> None:
        """Add a slot whose shape was not known beforehand. One thread calls this, in a fixed order."""

    def copy(self, name: str, at: int, tensor: Tensor, start: int, stop: int) -> None:
        """Fill a slot from its byte `at` on with the bytes of a tensor's elements [start, stop)."""
        for low, high in spans(start, stop):
            self.write(name, at + (low - start) * STORAGE[tensor.dtype].itemsize, tensor.raw(low, high))

    def add(self, name: str, tensor: Tensor) -> None:
        self.append(name, Slot(tensor.dtype, tensor.shape))
        self.copy(name, 0, tensor, 0, tensor.size)

    def region(self, name: str, first: int = 0) -> "Region":
        """A slot from its element `first` on. A complex one takes pairs of floats."""
        dtype = self.slots[name].dtype
        return Region(self, name, "F32" if dtype == "C64" else dtype, first)


class Region(NamedTuple):
    """The part of a slot that one weight fills."""

    writer: Writer
    name: str
    dtype: str
    first: int

    def _byte(self, element: int) -> int:
        return (self.first + element) * STORAGE[self.dtype].itemsize

    def write(self, start: int, raw: Values) -> None:
        self.writer.write(self.name, self._byte(start), raw)

    def copy(self, tensor: Tensor, start: int, stop: int) -> None:
        """Of a tensor that has this region's dtype."""
        self.writer.copy(self.name, self._byte(start), tensor, start, stop)


class MemoryWriter(Writer):
    def __init__(self, slots: Mapping[str, Slot], metadata: Mapping[str, str]) -> None:
        super().__init__({}, metadata)
        self.arrays: dict[str, Values] = {}
        for name, slot in slots.items():
            self.append(name, slot)

    def write(self, name: str, at: int, raw: Values) -> None:
        self.arrays[name].reshape(-1).view(np.uint8)[at : at + raw.nbytes] = raw.view(np.uint8)

    def append(self, name: str, slot: Slot) -> None:
        self.slots[name] = slot
        self.arrays[name] = np.empty(slot.shape, STORAGE[slot.dtype])
