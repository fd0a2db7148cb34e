"""Where the linear algebra runs."""

import importlib.util
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.tensor import Tensor, is_matrix
from weightsurgery.errors import SurgeryError, need
from weightsurgery.linalg.arrays import Array

# Importing torch and starting CUDA take seconds, in which a few CPU cores do about this many operations.
_REPAYS_A_GPU = 2e12


@dataclass(frozen=True)
class Device:
    """NumPy, or torch on the device that `torch_device` names."""

    torch_device: str | None = None

    def put(self, values: Values) -> Array:
        if self.torch_device is None:
            return values
        import torch

        on_cpu = self.torch_device == "mps" and values.dtype == np.float64
        return torch.from_numpy(np.ascontiguousarray(values)).to("cpu" if on_cpu else self.torch_device)

    def memory(self) -> int | None:
        """The bytes free on a CUDA device."""
        if not (self.torch_device or "").startswith("cuda"):
            return None
        import torch

        return torch.cuda.mem_get_info(self.torch_device)[0]


def algebra_cost(tensors: Iterable[Tensor]) -> float:
    """Roughly the floating-point operations that aligning or decomposing these layers takes."""
    return sum(12.0 * t.size * min(t.shape[0], t.size // t.shape[0]) for t in tensors if is_matrix(t.shape))


def choose(request: str | Device, operations: float) -> Device:
    """The device for a job of so many floating-point operations. `auto` takes CUDA only where that pays."""
    if isinstance(request, Device):
        return request
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", request):
        raise SurgeryError(f"The device {request!r} is unknown. Choose auto, cpu, cuda, cuda:N or mps.")
    worthwhile = operations > _REPAYS_A_GPU and shutil.which("nvidia-smi") and importlib.util.find_spec("torch")
    if request == "cpu" or (request == "auto" and not worthwhile):
        return Device()
    torch = need("torch", extra="torch", purpose=f"--device {request}")
    if request == "auto":
        return Device("cuda" if torch.cuda.is_available() else None)
    index = int(request.partition(":")[2] or 0)
    if not (torch.backends.mps.is_available() if request == "mps" else index < torch.cuda.device_count()):
        raise SurgeryError(f"torch finds no device {request} on this machine. Use --device cpu.")
    return Device(request)
