"""Reads a safetensors header, and says what a file is when it has none."""

import os
from pathlib import Path

import safetensors

from weightsurgery import documents
from weightsurgery.errors import SurgeryError, quantized
from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.precision import STORAGE
from weightsurgery.tensors.tensor import StoredTensor, Tensor

HEADER_LIMIT = 100_000_000


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise SurgeryError(f"{path} is missing or is not a regular file. Check the path, or fetch it again.")
    with path.open("rb") as file:
        return file.read(256)


def read_safetensors(file: OpenFile) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors in the order of their data, and its metadata."""
    path = file.path
    head = first_bytes(path)
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise _explain(path, head, str(error)) from None
    length = int.from_bytes(head[:8], "little")
    with file.descriptor() as descriptor:
        header = documents.parse(os.pread(descriptor, length, 8), f"The header of {path}", check_depth=False)
    metadata = header.pop("__metadata__", None) or {}
    tensors: dict[str, Tensor] = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in STORAGE:
            raise quantized(f"{name} in {path}", entry["dtype"].replace("F", "FP", 1))
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = StoredTensor(f"{name} in {path}", entry["dtype"], tuple(entry["shape"]), file, offset)
    return tensors, metadata


def _explain(path: Path, head: bytes, detail: str) -> SurgeryError:
    length, size = int.from_bytes(head[:8], "little"), path.stat().st_size
    if head.startswith(b"GGUF"):
        return quantized(str(path), "GGUF")
    if not head:
        finding = "is empty. Fetch or save it again."
    elif head.startswith(b"version https://git-lfs"):
        finding = "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    elif head[8:9] != b"{" and head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        finding = "is an HTML page, not weights. Download the file itself, logged in if the model is gated."
    elif size > 8 and head[8:9] != b"{":
        finding = "is not a safetensors or torch checkpoint, or its start is corrupt."
    elif size > 8 and length > HEADER_LIMIT:
        finding = f"declares a header of {length:,} bytes, past the limit of 100 MB. It is corrupt: fetch it again."
    elif size < 8 + length or "incomplete" in detail.lower():
        finding = "is truncated, or its size disagrees with its header. Fetch or save it again."
    else:
        finding = f"has a corrupt header ({detail}). Fetch or save it again."
    return SurgeryError(f"{path} {finding}")
