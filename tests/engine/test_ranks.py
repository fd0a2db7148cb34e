"""Real torchrun jobs of two CPU ranks, on this machine's loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import weightsurgery as ws
from tests.builders import MOVE, nudged, save, save_folder, snapshot, trio, weights

SHAPES = {"huge.weight": (9000, 1000), **{f"layer{index}.weight": (700, 300) for index in range(8)}, "norm.bias": (50,)}

MODELS = "--src src.safetensors --tgt tgt --tuned tuned.safetensors"

LINES = [
    f"teleport {MODELS} --exclude huge.*",
    f"teleport {MODELS} --exclude huge.* --emit residual",
    f"teleport {MODELS} --exclude huge.* --emit peft --rank 4",
    f"analogy {MODELS} --copy layer[1-5].*",
    f"paramdelta {MODELS} --exclude huge.* --space spectral",
    "extract --base src.safetensors --tuned tuned.safetensors",
    "merge --method dare_ties --density 0.5 --base src.safetensors tgt tuned.safetensors",
    "bank build bank --all --tgt tgt",
    "bank build bank --all --each --tgt tgt --emit residual",
]


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONHASHSEED"}
    command = [*launcher, "--nproc-per-node", "2", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)


def run_script(text):
    Path("script.py").write_text("import os, sys\nimport weightsurgery as ws\nrank = int(os.environ['RANK'])\n" + text)
    return torchrun("script.py")


def test_two_ranks_write_the_bytes_of_one_process(cli):
    source, target, _ = trio(weights(shapes=SHAPES))
    save_folder("tgt", target, 3, {"config.json": {"name": "target"}})
    bank = ws.Bank.init("bank", base="src.safetensors")
    bank.add([save(f"class{seed}.safetensors", nudged(source, seed, only=list(SHAPES)[1:])) for seed in (3, 4)])
    for index, line in enumerate(LINES):
        cli(f"{line} -o one/{index}")
    done = run_script(f"""
from weightsurgery.cli import ws as command
for index, line in enumerate({LINES}):
    before, write = [], os.pwrite
    os.pwrite = lambda *given: before.append(1) or write(*given)
    command([*line.split(), "-o", f"two/{{index}}"], standalone_mode=False)
    os.pwrite = write
    assert before or index in (1, 2, 8), (rank, line)  # In those, the leader writes what the others computed.
""")
    assert done.returncode == 0, done.stderr
    one, two = ({name[3:]: data for name, data in snapshot(folder).items()} for folder in ("one", "two"))
    assert one.keys() == two.keys() and [name for name in one if one[name] != two[name]] == []


def test_the_command_line_publishes_and_reports_once(cli):
    trio(weights(shapes=SHAPES))
    done = torchrun("-m", "weightsurgery", *f"analogy {MOVE} --json".split())
    assert done.returncode == 0, done.stderr
    shared = Path("out.safetensors").read_bytes()
    assert json.loads(done.stdout) == json.loads(cli(f"analogy {MOVE} --json --force").stdout)
    assert shared == Path("out.safetensors").read_bytes()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_leaves_no_output(cli, victim):
    trio(weights(shapes=SHAPES))
    done = run_script(f"""
from weightsurgery.cli import main
if rank == {victim}:
    os.pwrite = lambda *_: os.kill(os.getpid(), 9)
sys.argv[1:] = "analogy {MOVE}".split()
main()
""")
    assert done.returncode and "SIGKILL" in done.stderr and not Path("out.safetensors").exists()
    cli(f"analogy {MOVE}")
    assert not list(Path().glob(".ws-*"))


def test_errors_reach_every_rank_and_a_ranks_own_commands_stay_its_own():
    trio(weights(shapes=SHAPES))
    done = run_script(f"""
import subprocess
def attempt(**options):
    models = dict(source="src.safetensors", target="tgt.safetensors", tuned="tuned.safetensors")
    try:
        ws.analogy(**models, out="out.safetensors", distributed=True, **options)
    except (ws.SurgeryError, OSError) as error:
        print(error, file=open(f"errors{{rank}}", "a"))
attempt(scale=1 + rank)
attempt(scale=1e-12)
if rank == 1:
    def full(*_):
        raise OSError("disk full")
    os.pwrite = full
attempt()
import torch.distributed
torch.distributed.barrier()  # Rank 0 must have got here without rank 1 exiting.
if rank == 0:
    subprocess.run([sys.executable, "-m", "weightsurgery", *"analogy {MOVE} -o own".split()], check=True)
""")
    assert done.returncode == 0, done.stderr
    expected = [["different inputs", "Rounding", "Another rank"], ["different inputs", "Another rank", "disk full"]]
    for rank, messages in enumerate(expected):
        found = Path(f"errors{rank}").read_text().splitlines()
        assert [message in line for message, line in zip(messages, found, strict=True)] == [True] * 3, found
    assert Path("own").exists() and not Path("out.safetensors").exists() and not list(Path().glob(".ws-*"))


@pytest.mark.parametrize("line", [f"analogy {MOVE}", "bank build bank --all --tgt tgt.safetensors"])
def test_a_rank_that_fails_while_planning_is_missed_by_the_others(line):
    trio()
    ws.Bank.init("bank", base="src.safetensors").add("tuned.safetensors")
    Path("empty").mkdir()
    done = run_script(f"""
import click
from weightsurgery.cli import ws as command
log = open(f"errors{{rank}}", "w")
if rank == 1:
    os.chdir("empty")
try:
    command({line.split()}, standalone_mode=False)
except click.ClickException as error:  # Not a crash, on which torchrun would stop the other rank.
    print(error, file=log, flush=True)
""")
    assert done.returncode == 0, done.stderr
    assert "Another rank stopped" in Path("errors0").read_text()
    assert any(cause in Path("errors1").read_text() for cause in ("no such file", "is not a bank"))


def test_distributed_without_a_launcher_says_how_to_start_one(cli):
    trio()
    assert "torchrun" in cli(f"analogy {MOVE} --distributed", fails=True)
