"""torch's own files (.pt, .pth, .bin), which are read but never written."""

import argparse
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

from weightsurgery.errors import SurgeryError, need, some
from weightsurgery.formats.safetensors.reader import first_bytes
from weightsurgery.tensors.arrays import StateDict, is_torch

_NESTS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")


def is_pickle(path: Path) -> bool:
    """Whether a file is in one of torch's own formats, whatever its suffix."""
    head = first_bytes(path)
    return head.startswith((b"PK\x03\x04", b"\x80")) and head[8:9] != b"{"


def read_pickle(path: Path) -> StateDict:
    """The state dict in a .pt, .pth or .bin file, read without running any of its code."""
    torch = need("torch", extra="torch", purpose=f"Reading {path}")
    try:
        # Training scripts often save their options beside the weights; a Namespace is plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise SurgeryError(
            f"{path} is corrupt or holds Python objects besides tensors, and unpickling those could run code. "
            "If you trust it, load it yourself and save only its state dict."
        ) from None
    except Exception as error:  # torch reports a damaged archive through many exception types.
        raise SurgeryError(f"{path} is truncated or is not a torch state dict ({error}). Save it again.") from None
    for _ in _NESTS:
        if isinstance(state, Mapping):
            state = next((state[key] for key in _NESTS if isinstance(state.get(key), Mapping)), state)
    tensors = {str(key): value for key, value in state.items() if is_torch(value)} if isinstance(state, Mapping) else {}
    nested = [str(key) for key in state if isinstance(state[key], Mapping)] if isinstance(state, Mapping) else []
    if nested or not tensors:
        raise SurgeryError(
            f"{path} has no plain state dict at its top level or under {', '.join(_NESTS)} "
            f"(it nests: {some(nested) or 'nothing'}). Save the state dict that you mean by itself."
        )
    return tensors
