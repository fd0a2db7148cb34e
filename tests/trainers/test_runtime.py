"""Devices, precision and launches. The GPUs and the other processes are mocks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from trainers import processes
from trainers.abra.experts import train_domain
from trainers.config import DeviceSettings
from trainers.detectors.detr import Detr
from trainers.runtime import Runtime
from weightsurgery import SurgeryError


@pytest.fixture
def gpus(monkeypatch):
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "is_bf16_supported": lambda **_: True,
        "set_device": mock.Mock(),
        "get_device_properties": lambda device: SimpleNamespace(uuid=f"b{device.index}"),
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)


@pytest.fixture
def launch(monkeypatch, gpus):
    """The last of four processes, on machines a and b. Process 1 has b's first GPU."""
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("LOCAL_RANK", raising=False)

    def gather(every, own, _):
        every[:] = [*(["a", "b", "a"] if own == "b" else ["a0", "b0", "a1"]), own]

    group = mock.Mock(get_rank=lambda: 3, get_world_size=lambda: 4, all_gather_object=gather)
    monkeypatch.setattr(processes, "distributed", group)
    monkeypatch.setattr(processes.socket, "gethostname", lambda: "b")
    yield group
    processes._joined.cache_clear()


@pytest.mark.parametrize(
    ("device", "local_rank", "index", "backend"),
    [("cuda", None, 1, "nccl"), ("cuda", "0", 0, "gloo"), ("cuda:1", "0", 1, "nccl"), ("cuda:0", None, 0, "gloo")],
)
def test_a_process_finds_its_rank_and_its_gpu(launch, monkeypatch, device, local_rank, index, backend):
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    runtime = Runtime(DeviceSettings(device=device))
    assert (runtime.rank, runtime.processes, runtime.device_name) == (3, 4, f"cuda:{index}")
    torch.cuda.set_device.assert_called_once_with(torch.device("cuda", index))
    assert launch.new_group.call_args.kwargs["backend"] == backend


def test_half_a_launch_and_a_lost_process_are_errors(launch, monkeypatch):
    launch.barrier.side_effect = RuntimeError("Connection closed by peer")
    with pytest.raises(SurgeryError, match="Another process"):
        Runtime(DeviceSettings(device="cuda")).wait()
    monkeypatch.delenv("MASTER_ADDR")
    with pytest.raises(SurgeryError, match="lacks MASTER_ADDR"):
        Runtime(DeviceSettings())


def test_these_tests_stay_on_the_cpu_beside_a_gpu(gpus):
    assert Runtime(DeviceSettings()).device_name == "cpu"


def test_tf32_is_off_in_both_passes_and_restored(made, monkeypatch):
    convolutions, seen, losses = torch.backends.cudnn.conv, [], Detr.losses

    def watched(*given):
        terms = losses(*given)
        seen.append(convolutions.fp32_precision)
        terms["box"].register_hook(lambda _: seen.append(convolutions.fp32_precision))
        return terms

    monkeypatch.setattr(Detr, "losses", watched)
    train_domain(made["detr"], data=made["data"], out="out", max_steps=1, precision="fp32")
    assert (seen, convolutions.fp32_precision) == (["ieee", "ieee"], "tf32")
