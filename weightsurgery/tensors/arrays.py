"""Handles on NumPy arrays and torch tensors, and the way back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from weightsurgery.errors import SurgeryError, quantized
from weightsurgery.tensors.precision import CODE, Values
from weightsurgery.tensors.tensor import MemoryTensor, Tensor

StateDict = Mapping[str, Any]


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
    return {name: wrap(value, f"{name} in {label}") for name, value in state.items()}, shared_memory(state)


def shared_memory(state: StateDict) -> dict[str, str]:
    """For each name whose torch tensor is an earlier name's very memory, that name."""
    owners: dict[object, str] = {}
    aliases = {}
    for name, value in state.items():
        if is_torch(value) and not value.is_sparse and value.numel():
            owner = owners.setdefault((value.device, value.data_ptr(), value.shape, value.stride()), name)
            if owner != name:
                aliases[name] = owner
    return aliases


def unwrap(raw: Values, dtype: str, *, as_torch: bool) -> Any:
    """An array in storage form as a torch tensor or as an ordinary NumPy array."""
    if as_torch:
        import torch

        return torch.from_numpy(raw.view(np.int16)).view(torch.bfloat16) if dtype == "BF16" else torch.from_numpy(raw)
    if dtype == "BF16":
        import ml_dtypes

        return raw.view(ml_dtypes.bfloat16)
    return raw
