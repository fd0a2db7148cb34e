"""Files that many threads read or write by offset."""

import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np

from weightsurgery.errors import SurgeryError
from weightsurgery.tensors.precision import Values

# macOS gives a process 256 descriptors, and a large model has hundreds of shards.
_MOST_HELD = 96
# macOS refuses to move 2 GiB or more in one call.
LONGEST_CALL = 1 << 30

_held: "weakref.WeakSet[OpenFile]" = weakref.WeakSet()


class OpenFile:
    """The first files stay open, so that replacing one on disk cannot change what is read. Others open for each use."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        self.path, self._place, self._flags = path, path.absolute(), flags
        descriptor = os.open(path, flags)
        self._stamp = _stamp(descriptor)
        self._descriptor: int | None = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        _held.add(self)
        if len(_held) > _MOST_HELD:
            self.close()

    def close(self) -> None:
        self._descriptor = None
        _held.discard(self)
        self._close()

    def descriptor(self) -> AbstractContextManager[int]:
        return self._reopened() if self._descriptor is None else nullcontext(self._descriptor)

    @contextmanager
    def _reopened(self) -> Iterator[int]:
        descriptor = os.open(self._place, self._flags)
        try:
            if self._flags == os.O_RDONLY:
                self._require_stamp(descriptor)
            yield descriptor
        finally:
            os.close(descriptor)

    def require_unchanged(self) -> None:
        with self.descriptor() as descriptor:
            self._require_stamp(descriptor)

    def _require_stamp(self, descriptor: int) -> None:
        if _stamp(descriptor) != self._stamp:
            raise SurgeryError(f"{self.path} changed while it was being read. Wait until it is saved, and run again.")

    def read_into(self, array: Values, offset: int) -> None:
        buffer = array.view(np.uint8)
        with self.descriptor() as descriptor:
            while buffer.size:
                count = os.preadv(descriptor, [buffer.data[:LONGEST_CALL]], offset)
                if count == 0:
                    raise SurgeryError(f"{self.path} was cut short while it was being read.")
                buffer, offset = buffer[count:], offset + count

    def write_at(self, offset: int, data: memoryview) -> None:
        with self.descriptor() as descriptor:
            while data:
                count = os.pwrite(descriptor, data[:LONGEST_CALL], offset)
                data, offset = data[count:], offset + count


def _stamp(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns
