"""State dicts of NumPy arrays or torch tensors, and torch's pickle files that hold them."""

import argparse
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from weightsurgery.checkpoint.header import quantized
from weightsurgery.checkpoint.precision import CODE, Values
from weightsurgery.checkpoint.tensor import MemoryTensor, Tensor
from weightsurgery.errors import SurgeryError, need, some

StateDict = Mapping[str, Any]
_NESTS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")


def is_torch(value: object) -> bool:
    return any(kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(value).__mro__)


def wrap(value: Any, label: str) -> Tensor:
    """A handle on an array or torch tensor, without a copy where its layout and device allow."""
    if not (is_torch(value) or isinstance(value, np.ndarray | np.generic)):
        raise SurgeryError(f"{label} is a {type(value).__name__}, not a NumPy array or torch tensor.")
    name = str(value.dtype).removeprefix("torch.")
    if name.startswith(("float8", "float4", "q")):
        raise quantized(label, name.replace("float", "FP"))
    if name not in CODE:
        raise SurgeryError(f"{label} has the dtype {name}, which safetensors cannot hold.")
    if is_torch(value):
        import torch

        if value.is_meta:
            raise SurgeryError(f"{label} is on the meta device and has no values. Load the model's weights first.")
        value = value.detach().to_dense().cpu()
        value = (value.view(torch.int16) if name == "bfloat16" else value).numpy()
    array = np.asarray(value)
    return MemoryTensor(label, array.view(np.uint16) if name == "bfloat16" else array, CODE[name])


def wrap_all(state: StateDict, label: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Handles on a state dict's tensors, and for each name that shares an earlier one's memory, that name."""
    tensors = {name: wrap(value, f"{name} in {label}") for name, value in state.items()}
    owners: dict[object, str] = {}
    aliases = {}
    for name, value in state.items():
        if is_torch(value) and not value.is_sparse and value.numel():
            owner = owners.setdefault((value.device, value.data_ptr(), value.shape, value.stride()), name)
            if owner != name:
                aliases[name] = owner
    return tensors, aliases


def unwrap(raw: Values, dtype: str, *, as_torch: bool) -> Any:
    """An array in storage form as a torch tensor or as an ordinary NumPy array."""
    if as_torch:
        import torch

        return torch.from_numpy(raw.view(np.int16)).view(torch.bfloat16) if dtype == "BF16" else torch.from_numpy(raw)
    if dtype == "BF16":
        import ml_dtypes

        return raw.view(ml_dtypes.bfloat16)
    return raw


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
