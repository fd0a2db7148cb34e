"""Resuming, also after a lack of memory or disk space, and several processes."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.builders import assert_same, load
from tests.trainers.builders import torchrun
from trainers.abra.task import DetectionTask


def command(made, *more):
    return [
        "-m",
        "weightsurgery",
        "train",
        "domain",
        "--model",
        str(made["detr"]),
        "--data",
        str(made["data"]),
        "--device",
        "cpu",
        "-q",
        *more,
    ]


def test_a_killed_run_resumes_to_the_same_weights(cli, made):
    Path("config.yml").write_text("save_every: 0\nepochs: 8\naugment: true\n")
    line = command(made, "--config", "config.yml", "-o")
    run = subprocess.Popen(
        [sys.executable, *line, "killed"], env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    )
    while run.poll() is None and not (
        Path("killed.resume").exists() and Path("killed.metrics.jsonl").read_text().count("\n") > 8
    ):
        time.sleep(0.005)
    run.kill(), run.wait()
    assert "other inputs or settings" in cli("", *line[2:], "killed", "--seed", "1", fails=True)
    assert json.loads(cli("", *line[2:], "killed", "--json").stdout)["resumed_from"] > 0
    cli("", *line[2:], "whole")
    assert_same(load("killed"), load("whole"))
    assert (
        Path("killed.metrics.jsonl").read_text() == Path("whole.metrics.jsonl").read_text()
        and not Path("killed.resume").exists()
    )


def test_two_processes_train_what_one_does_with_accumulation(cli, made):
    subprocess.run([*torchrun(2), *command(made, "--max-steps", "4", "-o", "two")], check=True, timeout=200)
    cli("", *command(made, "--max-steps", "4", "--accumulate", "2", "-o", "one")[2:])
    matrices = [{name: tensor for name, tensor in load(out).items() if tensor.ndim == 2} for out in ("one", "two")]
    assert_same(*matrices, 2e-5)


@contextlib.contextmanager
def files_up_to(size):
    """A longer write fails as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("step", "settings", "subject", "resumed_from"),
    [(2, "save_every: 0", "out.resume", 2), (1, "cache: features", "features/", 0), (4, "lr: 1e-4", "out", 0)],
)
def test_a_disk_that_fills_up_is_named_and_the_run_goes_on(
    cli, made, monkeypatch, step, settings, subject, resumed_from
):
    Path("config.yml").write_text(settings)
    line = command(made, "--config", "config.yml", "--max-steps", "4", "--json", "-o")[2:]
    with contextlib.ExitStack() as stack, monkeypatch.context() as patch:

        def fill(_, done, __):
            if done == step + (subject == "out.resume"):
                stack.enter_context(files_up_to(2000))

        patch.setattr(DetectionTask, "after_step", fill)
        message = cli("", *line, "out", fails=True)
    assert f"Error: {subject}" in message and "cannot be written: File too large. Free some space" in message
    assert json.loads(cli("", *line, "out").stdout)["resumed_from"] == resumed_from
    cli("", *line, "whole")
    assert_same(load("out"), load("whole"))


def test_a_trained_run_whose_output_cannot_be_written_is_not_trained_again(cli, made, monkeypatch):
    line = command(made, "--max-steps", "2", "--json", "-o")[2:]
    with monkeypatch.context() as patch:
        patch.setattr(DetectionTask, "after_step", lambda *_: Path("out").touch())
        assert "out exists" in cli("", *line, "out", fails=True)
    Path("out").unlink()
    assert json.loads(cli("", *line, "out").stdout)["resumed_from"] == 2
    cli("", *line, "whole")
    assert_same(load("out"), load("whole"))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_run_that_is_out_of_memory_goes_on_in_smaller_batches(cli, made, monkeypatch, error):
    line, losses, calls = command(made, "--max-steps", "3", "--json", "-o", "out")[2:], DetectionTask.losses, []

    def failing(*given):
        calls.append(1)
        if len(calls) == 3:
            raise error
        return losses(*given)

    monkeypatch.setattr(DetectionTask, "losses", failing)
    assert "The GPU is out of memory. Lower --batch-size" in cli("", *line, fails=True)
    assert json.loads(cli("", *line, "--batch-size", "1", "--accumulate", "2").stdout)["resumed_from"] == 2
