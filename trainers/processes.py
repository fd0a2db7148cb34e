"""The processes of one launch: which GPU each takes, and how they exchange results."""

import atexit
import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

from weightsurgery import SurgeryError

_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ARRIVAL = timedelta(minutes=30)
# The others wait while the first process writes a model.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class Processes:
    """This process's place in the launch. By default it is alone."""

    device: torch.device
    rank: int = 0
    count: int = 1
    host_group: Any = None
    device_group: Any = None

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum of every process's tensor. It may take this one's memory."""
        is_direct = self.device_group is not None
        total = tensor if is_direct else tensor.cpu()
        with _peers():
            distributed.all_reduce(total, group=self.device_group if is_direct else self.host_group)
        return total.to(tensor.device)

    def wait(self) -> None:
        """Block until every process is here."""
        if self.count > 1:
            with _peers():
                distributed.barrier(self.host_group)


def join(device: str) -> Processes:
    """Meet the launch's other processes, if it has any. A bare `cuda` becomes this process's own GPU."""
    if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("RANK", "0") == "0":
        return Processes(torch.device(device))
    if missing := [name for name in _LAUNCH_VARIABLES if not os.environ.get(name)]:
        raise SurgeryError(
            f"The environment makes this one of several processes, but lacks {', '.join(missing)}. "
            "Have the launcher set them, or unset RANK and WORLD_SIZE to run alone."
        )
    return _joined(device)


@cache
def _joined(wanted: str) -> Processes:
    try:
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=_ARRIVAL)
            atexit.register(distributed.destroy_process_group)
        hosts: Any = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise SurgeryError(f"The processes did not meet ({reason}). Check {', '.join(_LAUNCH_VARIABLES)}.") from None
    rank, count, device = distributed.get_rank(), distributed.get_world_size(), torch.device(wanted)

    def gathered(own: str | None) -> list[str | None]:
        every: list[str | None] = [None] * count
        with _peers():
            distributed.all_gather_object(every, own, hosts)
        return every

    machines, gpu = gathered(socket.gethostname()), None
    if device.type == "cuda":
        if device.index is None:
            place = int(os.environ.get("LOCAL_RANK") or machines[:rank].count(machines[rank]))
            device = torch.device("cuda", place % torch.cuda.device_count())
        torch.cuda.set_device(device)
        gpu = str(torch.cuda.get_device_properties(device).uuid)
    # NCCL needs a GPU for each process. Otherwise they exchange through the host's memory.
    each_has_a_gpu = len(set(gathered(gpu)) - {None}) == count
    gpus = distributed.new_group(backend="nccl", timeout=_PATIENCE) if each_has_a_gpu else None
    return Processes(device, rank, count, hosts, gpus)


@contextlib.contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0][:200]
        raise SurgeryError(
            f"Another process of this launch does not answer ({reason}). Its own message gives the cause. "
            "Mend that, and repeat the command."
        ) from None
