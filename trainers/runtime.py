"""The device, precision and distributed processes of a run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainers.config import DeviceSettings
from trainers.processes import join
from weightsurgery import SurgeryError
from weightsurgery.toolkit import torch_device


class Runtime:
    """Where this process computes, in which precision, and how it exchanges results with the others."""

    def __init__(self, settings: DeviceSettings) -> None:
        self._launch = join(_device_for(settings.device))
        self.device, self.rank, self.processes = self._launch.device, self._launch.rank, self._launch.count
        suits_bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        if settings.precision == "fastest" and self.device.type == "cpu":
            suits_bf16 = torch.cpu._is_avx512_bf16_supported()
        self.bf16 = settings.precision == "bf16" or (settings.precision != "fp32" and suits_bf16)
        self.progress = settings.progress and self.rank == 0

    @property
    def device_name(self) -> str:
        """This process's device as `--device` takes it, where a bare `cuda` would mean every GPU."""
        if self.device.type != "cuda":
            return self.device.type
        return f"cuda:{torch.cuda.current_device() if self.device.index is None else self.device.index}"

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """The precision of a forward pass."""
        with without_tf32(), torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            yield

    def attention(self, tokens: int) -> AbstractContextManager[object]:
        """On a CPU, the fused kernel's backward pass is far slower than plain products for short sequences."""
        is_short_on_cpu = self.device.type == "cpu" and torch.is_grad_enabled() and tokens <= 256
        return sdpa_kernel(SDPBackend.MATH) if is_short_on_cpu else nullcontext()

    def frozen(self, model: torch.nn.Module) -> Any:
        """The model on the device, not to be trained. Autocast would round its matrices anew on every step."""
        if self.bf16:
            for layer in model.modules():
                if isinstance(layer, torch.nn.Linear):
                    layer.weight = torch.nn.Parameter(layer.weight.bfloat16())
        return model.to(self.device).eval().requires_grad_(False)

    def average(self, tensors: list[torch.Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.processes > 1:
            mean = self._launch.sum(torch.cat([tensor.flatten() for tensor in tensors])) / self.processes
            for tensor, part in zip(tensors, mean.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def average_gradients(self, parameters: list[torch.nn.Parameter]) -> None:
        """Average over the processes. A parameter that none has a gradient for keeps none, and is not updated."""
        if self.processes > 1:
            present = torch.tensor([parameter.grad is not None for parameter in parameters], device=self.device).float()
            gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
            self.average([*gradients, present])
            for parameter, gradient, share in zip(parameters, gradients, present.tolist(), strict=True):
                parameter.grad = gradient if share else None

    def wait(self) -> None:
        """Block until every process is here."""
        self._launch.wait()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep float32 what it is. By default, CUDA's convolutions round it to 10 bits."""
    cudnn: Any = torch.backends.cudnn
    has_new_settings = hasattr(cudnn, "conv")
    setting, exact = ("fp32_precision", "ieee") if has_new_settings else ("allow_tf32", False)
    with ExitStack() as stack:
        for backend in (torch.backends.cuda.matmul, cudnn.conv if has_new_settings else cudnn):
            stack.callback(setattr, backend, setting, getattr(backend, setting))
            setattr(backend, setting, exact)
        yield


def _device_for(request: str) -> str:
    """The one device that `--device` asks for. A bare `cuda` stays so: it is the process's current GPU."""
    if request != "auto":
        device = torch_device(request)
        if "," in request:
            raise SurgeryError("A trainer's process uses one GPU. For several, start it with torchrun.")
        return "cuda" if request == "cuda" else device
    return best_device()


def best_device() -> str:
    """What `--device auto` takes."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"
