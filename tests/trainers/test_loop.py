"""Resuming, and several processes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.builders import assert_same, load
from tests.trainers.builders import torchrun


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
    subprocess.run(
        [*torchrun(2), *command(made, "--max-steps", "4", "--device", "cpu", "-o", "two")], check=True, timeout=200
    )
    cli("", *command(made, "--max-steps", "4", "--device", "cpu", "--accumulate", "2", "-o", "one")[2:])
    matrices = [{name: tensor for name, tensor in load(out).items() if tensor.ndim == 2} for out in ("one", "two")]
    assert_same(*matrices, 2e-5)
