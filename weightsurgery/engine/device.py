"""Where the linear algebra runs."""

import contextlib
import importlib.util
import math
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from weightsurgery.engine.cost import Cost
from weightsurgery.engine.execute import Step
from weightsurgery.engine.machine import default_workers
from weightsurgery.engine.ranks import Ranks
from weightsurgery.errors import SurgeryError, need
from weightsurgery.linalg.arrays import Array, Put, stay
from weightsurgery.tensors.precision import Values

Result = TypeVar("Result")

# Importing torch and starting CUDA take about five seconds, in which one CPU core does this many operations.
_REPAYS_A_GPU = 5e11
_PINNED = 256 << 20


@dataclass
class _TorchDevice:
    """One torch device, and the work that is on it."""

    name: str
    room: float = math.inf
    used: int = 0
    streams: list[Any] = field(default_factory=list)
    """Idle ones. torch caches memory by stream, so they are reused."""

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")

    def put(self, values: Values) -> Array:
        import torch

        tensor = torch.from_numpy(np.ascontiguousarray(values))
        if self.is_cuda and 0 < values.nbytes <= _PINNED:  # Only pinned memory travels while kernels run.
            tensor = tensor.pin_memory()
        return tensor.to("cpu" if self.name == "mps" and values.dtype == np.float64 else self.name)

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        import torch

        try:
            stream = self.streams.pop()
        except IndexError:
            stream = torch.cuda.Stream(self.name)
        try:
            with torch.cuda.device(self.name), torch.cuda.stream(stream):
                yield
        except torch.cuda.OutOfMemoryError:
            raise SurgeryError(f"{self.name} is out of memory. Use --workers 1, or --device cpu.") from None
        finally:
            self.streams.append(stream)


class Device:
    """NumPy, or torch on the named devices.

    Each layer goes to the least busy device with room for it, on a CUDA stream of its own. So while one worker
    reads, another's panels travel and a third's are multiplied. If the devices are `optional`, a layer that fits on
    none stays with NumPy.
    """

    def __init__(self, *names: str, optional: bool = False) -> None:
        self._optional = optional
        self.names, self._devices, self._changed = names, list(map(_TorchDevice, names)), threading.Condition()

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Around a whole run."""
        gpus = [device for device in self._devices if device.is_cuda]
        for device in gpus:
            import torch

            try:
                # torch loads its solvers lazily, and not thread-safely.
                torch.linalg.inv(torch.eye(2, device=device.name))
                device.room = 0.8 * torch.cuda.mem_get_info(device.name)[0]
            except RuntimeError as error:  # It is full, or another process has it exclusively.
                if not self._optional:
                    reason = str(error).partition("\n")[0]
                    raise SurgeryError(f"{device.name} cannot be used: {reason}. Choose another --device.") from None
                device.room = 0
        with exact_products() if gpus else contextlib.nullcontext():
            yield

    def step(self, work: Callable[[Put], Result], size: int, cost: Cost, lane: str = "") -> Step[Result]:
        """A step whose work is given the function that moves values to its device."""
        return Step(partial(self._on_a_device, work, cost.memory + 1), size, cost, lane)

    def _on_a_device(self, work: Callable[[Put], Result], memory: int) -> Result:
        devices = [device for device in self._devices if memory <= device.room]
        if not devices and (self._optional or not self._devices):
            return work(stay)
        devices = devices or [max(self._devices, key=lambda device: device.room)]  # The cost is an estimate from above.
        with self._changed:
            while not (
                fitting := [device for device in devices if not device.used or device.used + memory <= device.room]
            ):
                self._changed.wait()
            device = min(fitting, key=lambda device: device.used)
            device.used += memory
        try:
            with device.own_stream() if device.is_cuda else contextlib.nullcontext():
                return work(device.put)
        finally:
            with self._changed:
                device.used -= memory
                self._changed.notify_all()


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Without TF32, which the calling program may have turned on, and which keeps three digits."""
    import torch

    products = torch.backends.cuda.matmul
    setting, exact = ("fp32_precision", "ieee") if hasattr(products, "fp32_precision") else ("allow_tf32", False)
    before = getattr(products, setting)
    setattr(products, setting, exact)
    try:
        yield
    finally:
        setattr(products, setting, before)


def choose(request: str | Device, operations: float, ranks: Ranks = Ranks()) -> Device:  # noqa: B008  It is frozen.
    """The device for a job of so many floating-point operations. `auto` takes CUDA only where that pays.

    `cuda` is every GPU, or this rank's share of them.
    """
    if isinstance(request, Device):
        return request
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,4}(,\d{1,4})*)?", request):
        raise SurgeryError(f"The device {request!r} is unknown. Choose auto, cpu, cuda, cuda:N[,M...] or mps.")
    repays = operations / ranks.count > _REPAYS_A_GPU * default_workers(ranks.here)
    worthwhile = repays and shutil.which("nvidia-smi") and importlib.util.find_spec("torch")
    if request == "cpu" or (request == "auto" and not worthwhile):
        return Device()
    torch = need("torch", extra="torch", purpose=f"--device {request}")
    if request == "mps" and torch.backends.mps.is_available():
        return Device("mps")
    present, listed = torch.cuda.device_count(), request.partition(":")[2]
    chosen = list(dict.fromkeys(map(int, listed.split(",")))) if listed else list(range(present))
    if request == "auto" and not torch.cuda.is_available():
        return Device()
    if request == "mps" or not chosen or max(chosen) >= present:
        raise SurgeryError(f"torch finds no device {request} on this machine. Use --device cpu.")
    own = chosen[ranks.place % len(chosen) :: ranks.here]
    return Device(*(f"cuda:{index}" for index in own), optional=request == "auto")
