"""Devices, workers and memory change the speed, and never the result."""

import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import weightsurgery as ws
from tests.builders import assert_same, load, nudged, save, shrink_panels, trio, weights
from weightsurgery.engine import device as devices
from weightsurgery.engine import execute, machine
from weightsurgery.engine.cost import Cost
from weightsurgery.engine.device import Device, choose
from weightsurgery.engine.ranks import Ranks
from weightsurgery.linalg.sharing import share

GPUS = torch.cuda.device_count()

MODELS = {"source": "src.safetensors", "target": "tgt.safetensors", "tuned": "tuned.safetensors"}

EXTRACT = {"base": "src.safetensors", "tuned": "tuned.safetensors"}

JOBS = {
    "teleport": lambda **given: ws.teleport(**MODELS, **given),
    "paramdelta": lambda **given: ws.paramdelta(**MODELS, space="spectral", **given),
    "svft": lambda **given: ws.extract(**EXTRACT, kind="svft", lossy=True, **given),
    "decompose": lambda **given: ws.decompose("src.safetensors", **given),
    "tsv": lambda **given: ws.merge(
        ["tgt.safetensors", "tuned.safetensors"], method="tsv", base="src.safetensors", **given
    ),
}

every_other_way = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", id="numpy in panels"),
        pytest.param(Device("cpu", "cpu"), id="two torch devices"),
        pytest.param("cuda:0", marks=pytest.mark.skipif(GPUS < 1, reason="no GPU")),
        pytest.param("cuda", marks=pytest.mark.skipif(GPUS < 2, reason="fewer than two GPUs")),
    ],
)


@every_other_way
@pytest.mark.parametrize("job", JOBS)
def test_panels_and_devices_give_the_result_of_whole_matrices_in_numpy(monkeypatch, job, device):
    trio()
    expected = load(JOBS[job](out="whole.safetensors", device="cpu").out)
    shrink_panels(monkeypatch)
    assert_same(load(JOBS[job](out="other.safetensors", device=device, workers=4).out), expected, 2e-5)


@every_other_way
def test_inspect_likewise(monkeypatch, device):
    trio()

    def figures(device):
        report = ws.inspect("src.safetensors", "tgt.safetensors", residuals=["tuned.safetensors"], top=4, device=device)
        return [
            (each.max_angle_deg, each.teleport_vs_addition, each.residuals[0].inside_target) for each in report.layers
        ]

    expected = figures("cpu")
    shrink_panels(monkeypatch)
    np.testing.assert_allclose(figures(device), expected, atol=1e-4)


def test_workers_that_help_with_one_layer_do_not_change_its_bytes(monkeypatch):
    trio(weights(shapes={"only.weight": (200, 60)}))
    shrink_panels(monkeypatch)
    assert len({Path(JOBS["teleport"](out=str(count), workers=count).out).read_bytes() for count in (1, 2, 8)}) == 1


def test_idle_workers_share_a_step_and_a_helpers_error_surfaces():
    meeting = threading.Barrier(3, timeout=20)

    def work():
        owner = threading.current_thread()
        assert sorted(share(lambda _: meeting.wait(), range(3))) == [0, 1, 2]
        share(lambda _: meeting.wait() / (threading.current_thread() is owner), range(3))

    with pytest.raises(ZeroDivisionError):
        execute.gather([execute.Step(work, 1)], workers=3)


def test_layers_spread_over_devices_within_each_ones_memory():
    device, loads = Device("cpu", "cpu"), []
    for seat in device._devices:
        seat.room = 25 << 20

    def work(put):
        time.sleep(0.01)
        loads.append((id(put.__self__), put.__self__.used >> 20))

    sizes = [10] * 12 + [40] + [10] * 4
    execute.gather([device.step(work, 1, Cost(size << 20)) for size in sizes], workers=8)
    assert len({seat for seat, _ in loads}) == 2 and {40} < {load for _, load in loads} <= {10, 20, 40}


@pytest.mark.parametrize(
    ("request_", "operations", "ranks", "expected"),
    [
        ("cuda", 0, Ranks(), "0123"),
        ("cuda:3,1", 0, Ranks(), "31"),
        ("cuda", 0, Ranks(3, 4, 1, 2), "13"),
        ("cuda", 0, Ranks(5, 8, 5, 8), "1"),
        ("auto", 1e11, Ranks(), ""),
        ("auto", 1e15, Ranks(), "0123"),
    ],
)
def test_which_of_four_gpus_are_taken(monkeypatch, request_, operations, ranks, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    assert choose(request_, operations, ranks).names == tuple(f"cuda:{index}" for index in expected)
    with pytest.raises(ws.SurgeryError, match="no device cuda:0,4"):
        choose("cuda:0,4", 0)


def test_a_callers_tf32_is_set_aside_and_restored():
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    with devices.exact_products():
        inside = products.fp32_precision
    after, products.fp32_precision = products.fp32_precision, before
    assert (inside, after) == ("ieee", "tf32")


@pytest.mark.parametrize(
    ("job", "copies"),
    [
        (lambda **given: ws.analogy(**MODELS, **given), 0.3),
        (JOBS["teleport"], 1.5),
        (JOBS["paramdelta"], 1.5),
        (lambda **given: ws.extract(**EXTRACT, rank=4, **given), 0.5),
        (JOBS["svft"], 0.5),
        (JOBS["decompose"], 0.5),
        (lambda out, **given: ws.inspect("src.safetensors", "tgt.safetensors", top=4, **given), 0.5),
    ],
    ids=["analogy", "teleport", "paramdelta", "lora", "svft", "decompose", "inspect"],
)
def test_an_embedding_is_never_held_in_several_copies(monkeypatch, job, copies):
    source = {"table.weight": weights(shapes={"": (130_000, 128)})[""].bfloat16()}
    for seed, name in enumerate(("src", "tgt", "tuned")):
        save(f"{name}.safetensors", nudged(source, seed + 1, 0.1))
    for name in ("linalg.panels.KEPT_SIZE", "linalg.panels.PANEL_SIZE"):
        monkeypatch.setattr(f"weightsurgery.{name}", 1 << 18)
    tracemalloc.start()
    try:
        job(out="out.safetensors", workers=1)
        assert tracemalloc.get_traced_memory()[1] < copies * 4 * source["table.weight"].numel()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("optional", [False, True])
def test_a_full_device_gets_no_layer_and_auto_keeps_what_fits_nowhere(optional):
    device = Device("cpu", "cpu", optional=optional)
    full, free = device._devices
    full.room, free.room = 1, 100 << 20

    def work(put):
        time.sleep(0.01)
        return getattr(put, "__self__", None)

    seats = execute.gather([device.step(work, 1, Cost(size << 20)) for size in (60, 60, 60, 200)], workers=4)
    assert seats == [free, free, free, None if optional else free]


@pytest.mark.parametrize(
    ("listing", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_a_schedulers_memory_limit_counts(monkeypatch, listing, file):
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("12345\n"), Path("memory.max").write_text("max\n"), Path("groups").write_text(listing)
    monkeypatch.setattr(machine, "_GROUPS", Path("groups"))
    monkeypatch.setattr(machine, "_LIMITS", Path())
    assert machine.machine_memory() == 12345
