"""Writes a safetensors file. Any thread, or any rank, can fill any part of it."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from weightsurgery import documents
from weightsurgery.engine.writer import MemoryWriter, Slot, Writer
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.safetensors.reader import HEADER_LIMIT
from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.precision import STORAGE, Values
from weightsurgery.tensors.tensor import Tensor, spans


class FileWriter(Writer):
    """A safetensors file, written inside a `with` block.

    The header goes in last. `spare` bytes are kept in it for appended slots and for metadata that grows; the
    format allows trailing spaces. Names are stored without `prefix`.

    A `guest` fills slots of a file that another process has opened, and leaves the header to that one.
    """

    def __init__(
        self,
        path: Path,
        slots: Mapping[str, Slot],
        metadata: Mapping[str, str],
        spare: int = 0,
        prefix: str = "",
        *,
        guest: bool = False,
    ) -> None:
        super().__init__({}, metadata)
        self._path, self._prefix, self._end, self._guest = path, prefix, 0, guest
        self._offsets: dict[str, int] = {}
        # Wide dtypes first, so that every tensor is aligned without gaps.
        for name, slot in sorted(slots.items(), key=lambda item: -STORAGE[item[1].dtype].itemsize):
            self.append(name, slot)
        self._room = min(-(-(len(self._header()) + spare) // 8) * 8, HEADER_LIMIT)

    def _header(self) -> bytes:
        entries = {
            name.removeprefix(self._prefix): {
                "dtype": slot.dtype,
                "shape": slot.shape,
                "data_offsets": (at, at + slot.nbytes),
            }
            for (name, slot), at in zip(self.slots.items(), self._offsets.values(), strict=True)
        }
        header = documents.compact({"__metadata__": dict(sorted(self.metadata.items())), **entries}).encode()
        if len(header) > HEADER_LIMIT:
            raise SurgeryError(f"{self._path.name} would need a header above 100 MB. Narrow the work with --include.")
        return header

    def __enter__(self) -> "FileWriter":
        # Write-only and at its full length from the start: otherwise an NFS client may write a whole page back, over
        # the part of it that another machine has filled.
        if not self._guest:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("xb") as file:
                file.truncate(8 + self._room + self._end)
                _reserve(file.fileno(), 8 + self._room + self._end)
        self._file = OpenFile(self._path, os.O_WRONLY)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None and not self._guest:
                header = self._header()
                assert len(header) <= self._room, "too little spare room was kept in the header"
                if 100 * (self._room - len(header) - 8) > self._end:
                    self._close_up(-(-len(header) // 8) * 8)
                self._file.write_at(0, memoryview(self._room.to_bytes(8, "little") + header.ljust(self._room)))
        finally:
            self._file.close()

    def _close_up(self, room: int) -> None:
        """Move the data forward, where the unused room would be a noticeable part of the file."""
        with self._path.open("rb") as file:
            for start, stop in spans(0, self._end):
                data = os.pread(file.fileno(), stop - start, 8 + self._room + start)
                self._file.write_at(8 + room + start, memoryview(data))
        self._room = room
        os.truncate(self._path, 8 + room + self._end)

    def append(self, name: str, slot: Slot) -> None:
        self.slots[name], self._offsets[name] = slot, self._end
        self._end += slot.nbytes

    def _start_of(self, name: str) -> int:
        return 8 + self._room + self._offsets[name]

    def write(self, name: str, at: int, raw: Values) -> None:
        self._file.write_at(self._start_of(name) + at, raw.view(np.uint8).data)

    def copy(self, name: str, at: int, tensor: Tensor, start: int, stop: int) -> None:
        width, stored, copied = STORAGE[tensor.dtype].itemsize, tensor.file_range(), 0
        if stored and hasattr(os, "copy_file_range"):
            origin, place = stored[1] + start * width, self._start_of(name) + at
            with (
                stored[0].descriptor() as source,
                self._file.descriptor() as sink,
                _unless(errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM),
            ):
                copied = os.copy_file_range(source, sink, (stop - start) * width, origin, place) // width
        # Whatever the kernel did not copy, as between file systems.
        super().copy(name, at + copied * width, tensor, start + copied, stop)


def open_writer(
    stack: contextlib.ExitStack,
    path: Path | None,
    slots: Mapping[str, Slot],
    metadata: Mapping[str, str],
    **layout: Any,
) -> Writer:
    """A writer of this file, or without one of memory. `layout` is for `FileWriter`."""
    return stack.enter_context(FileWriter(path, slots, metadata, **layout)) if path else MemoryWriter(slots, metadata)


def write_file(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write tensors as they are, one after another."""
    slots = {name: Slot(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    with FileWriter(path, slots, metadata) as writer:
        for name, tensor in tensors.items():
            writer.copy(name, 0, tensor, 0, tensor.size)


def _reserve(descriptor: int, size: int) -> None:
    """Claim the disk space at once, where the file system can: a full disk shows before any work, and writes go faster.

    Where it cannot, as on older NFS, os.posix_fallocate would write to every block instead.
    """
    fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate", None)
    failed = fallocate and fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(code, os.strerror(code))


@contextlib.contextmanager
def _unless(*codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise
