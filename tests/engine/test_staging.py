"""Nothing that a user has is ever harmed, however a run ends."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import weightsurgery as ws
from tests.builders import (
    MOVE,
    assert_same,
    load,
    nudged,
    refused,
    save_folder,
    snapshot,
    summed,
    trio,
    weights,
)
from weightsurgery.engine import staging

FOLDERS = "analogy --src src.safetensors --tuned tuned.safetensors --tgt tgt --force -o"


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


def test_nothing_is_overwritten_unasked_and_an_input_never(cli):
    save_folder("models/tgt", trio()[1], files={"config.json": {}})
    cli(f"analogy {MOVE}")
    refused(cli, f"analogy {MOVE}", "--force")
    Path("link.safetensors").symlink_to("src.safetensors"), os.link("tuned.safetensors", "hard.safetensors")
    for out in ("tgt.safetensors", "link.safetensors", "hard.safetensors"):
        refused(cli, f"analogy {MOVE} --force -o {out}", "input")
    for out in ("models", "models/tgt", "."):
        refused(cli, f"{FOLDERS} {out} --tgt models/tgt", "input")
    refused(cli, f"{FOLDERS} models/tgt/config.json --tgt models/tgt --emit residual", "input")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_that_is_all_model_is_exchanged_in_one_step_if_possible(cli, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    source, target, tuned = trio()
    save_folder("tgt", target, 2)
    out = save_folder("out", weights(3))
    out.chmod(0o710)
    before = out.stat()
    cli(f"{FOLDERS} out")
    assert_same(load("out"), summed(source, target, tuned))
    assert names_in("out") == names_in("tgt") and not list(Path().glob(".ws-*"))
    assert out.stat().st_mode == before.st_mode
    assert (out.stat().st_ino != before.st_ino) == (can_exchange and sys.platform == "linux")


def test_force_drops_the_old_model_and_keeps_the_users_files(cli):
    source, target, tuned = trio()
    save_folder("tgt", target, 2, {"README.md": "the target's"})
    mine = {"notes.txt": "mine", "README.md": "mine", "logs/run.txt": "mine", "optimizer.pt": "mine"}
    save_folder("out", weights(3), files={**mine, "chat_template.jinja": "old", "pytorch_model.bin": "old"})
    cli(f"{FOLDERS} out")
    assert_same(load("out"), summed(source, target, tuned))
    assert {name: Path("out", name).read_text() for name in mine} == mine
    assert not {"model.safetensors", "pytorch_model.bin", "chat_template.jinja"} & {
        p.name for p in Path("out").iterdir()
    }
    Path("out/logs/config.json").write_text("mine")
    refused(cli, f"{FOLDERS} out/logs", "holds no model")


def test_permissions_follow_the_umask(cli):
    save_folder("tgt", trio()[1])
    for path in Path().rglob("*.safetensors"):
        path.chmod(0o644)
    previous = os.umask(0o027)
    try:
        cli(f"{FOLDERS} out")
    finally:
        os.umask(previous)
    assert [Path(path).stat().st_mode & 0o777 for path in ("out", "out/model.safetensors")] == [0o750, 0o640]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_everything_as_it_was(cli, monkeypatch, failure):
    trio()
    cli(f"analogy {MOVE}")

    def fail(*_):
        raise failure

    monkeypatch.setattr(os, "pwrite", fail)
    refused(cli, f"teleport {MOVE} --force", "No space left" if isinstance(failure, OSError) else "Aborted")


def test_copying_works_between_file_systems(monkeypatch):
    source, target, _ = trio()

    def other_device(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "copy_file_range", other_device, raising=False)
    tuned = nudged(source, 2, only=["tall.bias"])
    assert_same(
        load(ws.analogy(source=source, target="tgt.safetensors", tuned=tuned).out), summed(source, target, tuned)
    )


def test_killing_a_run_at_random_points_harms_nothing(cli):
    save_folder("tgt", trio(weights(shapes={f"layer.{index}": (1000, 500) for index in range(6)}))[1], 3)
    cli(f"{FOLDERS} out --scale 2")
    doubled = snapshot("out")
    cli(f"{FOLDERS} out")
    earlier, inputs, rng, killed = snapshot("out"), snapshot("tgt"), random.Random(0), 0
    for attempt in range(10):
        leftovers = set(Path("out").glob(".ws-*"))
        run = subprocess.Popen([sys.executable, "-m", "weightsurgery", *f"{FOLDERS} out --scale 2 -q".split()])
        while run.poll() is None and not set(Path("out").glob(".ws-*")) - leftovers:
            time.sleep(0.0005)
        time.sleep(rng.uniform(0, 0.004 * attempt))
        run.kill()
        killed += run.wait() == -signal.SIGKILL
        published = {name: data for name, data in snapshot("out").items() if ".ws-" not in name}
        assert published in (earlier, doubled) and snapshot("tgt") == inputs
    assert killed
    cli(f"{FOLDERS} out")
    assert not list(Path().rglob(".ws-*"))


def test_the_next_run_restores_an_output_that_was_between_two_renames(cli):
    trio()
    save_folder(".ws-staging-x/old/model", weights()), Path(".ws-staging-x/new").mkdir()
    cli(f"analogy {MOVE}")
    assert_same(load("model"), weights())


def test_a_living_runs_staging_area_is_left_alone(cli):
    trio()
    starting = Path(f".ws-staging-{os.getpid()}-x")
    starting.mkdir()
    with staging.Destination(Path("other.txt")).staged() as draft:
        draft.write_text("safe")
        cli(f"analogy {MOVE}")
    assert Path("other.txt").read_text() == "safe" and starting.exists()
