"""`--force` replaces a model's own files, and nothing else."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.builders import MOVE, assert_same, load, refused, save, save_folder, snapshot, summed, trio, weights

INTO = "analogy --src src.safetensors --tuned tuned.safetensors --tgt tgt -o"
FORCE = f"{INTO} out --force"


@pytest.fixture
def expected():
    source, target, tuned = trio()
    save_folder("tgt", target, files={"config.json": {}})
    return summed(source, target, tuned)


def names(folder="out"):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")}


def in_own_mounts(script):
    """Run a shell script where it can mount folders, unseen by other processes."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "mount", "--bind", ".", "."]).returncode:
        pytest.skip("Folders cannot be mounted here.")
    command = ["unshare", "-rm", "sh", "-ec", script.replace("ws ", f"{sys.executable} -m weightsurgery ")]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["bus.safetensors", "model.h5", "model.bin", "best.pt"])
def test_a_project_folder_is_no_model_even_with_a_copy_of_an_output(cli, expected, name):
    cli(f"{INTO} earlier")
    Path("out").mkdir(), Path("out/config.json").write_text("mine")
    shutil.copy("earlier/model.safetensors", Path("out", name))
    refused(cli, FORCE, "holds no model")


def test_no_stale_weights_survive_and_the_users_stay(cli, expected):
    stale = {
        "modules.json": [{"path": "2_Dense"}],
        "config.json": {"auto_map": {"AutoModel": "modeling_old.Model"}},
        **dict.fromkeys(["2_Dense/model.safetensors", "2_Dense/config.json", "modeling_old.py"], "{}"),
        **dict.fromkeys(["adapter_model.safetensors", "adapter_config.json", "pytorch_model.bin"], "{}"),
    }
    mine = dict.fromkeys(["best.pt", "train.py", "LICENSE", "backup/model.safetensors", "backup/config.json"], "{}")
    save_folder("out", weights(3), 3, stale | mine)
    inodes = {name: Path("out", name).stat().st_ino for name in (".", "backup", *mine)}
    cli(FORCE)
    assert names() == {"model.safetensors", "config.json", "backup", *mine}
    assert inodes == {name: Path("out", name).stat().st_ino for name in inodes}
    assert_same(load("out"), expected)


def test_what_an_earlier_run_wrote_goes_with_its_model(cli, expected):
    save("tgt/value_head.safetensors", {"value.weight": expected["tall.bias"]})
    Path("tgt/LICENSE").write_text("the old model's")
    cli(FORCE)
    assert {"value_head.safetensors", "LICENSE"} <= names()
    Path("tgt/value_head.safetensors").unlink(), Path("tgt/LICENSE").unlink()
    shutil.copy("out/model.safetensors", "out/best.safetensors")
    cli(FORCE)
    assert names() == {"model.safetensors", "config.json", "best.safetensors"}


def test_an_output_whose_weights_have_no_standard_name_can_be_replaced(cli, expected):
    Path("tgt/model.safetensors").rename("tgt/detector.safetensors")
    cli(FORCE), cli(FORCE)
    assert_same(load("out/detector.safetensors"), expected)


def test_a_collision_is_refused_before_the_work_unless_the_files_are_equal(cli, expected, monkeypatch):
    Path("tgt/LICENSE").write_text("the target's")
    save_folder("out", weights(3), files={"LICENSE": "mine"})
    with monkeypatch.context() as patch:
        patch.setattr("weightsurgery.engine.execute.run", lambda *_, **__: pytest.fail("The work began."))
        refused(cli, FORCE, "its own LICENSE")
    Path("out/LICENSE").write_text("the target's")
    cli(FORCE)
    assert_same(load("out"), expected)


def test_names_that_leave_the_folder_are_not_followed(cli, expected):
    data = save_folder("data", weights(4), files={"config.json": {}})
    before = snapshot(data)
    save_folder("out", weights(3), files={"modules.json": [{"path": "../data"}, {"path": "linked"}]})
    Path("out/linked").symlink_to("../data")
    listing = '["model.safetensors", "../data/config.json", "linked/config.json"]'
    save("out/model.safetensors", weights(3), {"weightsurgery/files": listing})
    cli(FORCE)
    assert snapshot(data) == before and Path("out/linked").is_symlink()


def test_an_unreadable_subfolder_is_left_alone(expected):
    save_folder("out", weights(3), files={"closed/notes.txt": "mine"})
    powerless = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    if powerless and (not shutil.which("setpriv") or subprocess.run([*powerless, "true"]).returncode):
        pytest.skip("root can read everything here.")
    Path("out/closed").chmod(0)
    done = subprocess.run([*powerless, sys.executable, "-m", "weightsurgery", *FORCE.split()], capture_output=True)
    Path("out/closed").chmod(0o700)
    assert done.returncode == 0, done.stderr
    assert Path("out/closed/notes.txt").read_text() == "mine"
    assert_same(load("out"), expected)


def test_a_volume_works_as_the_output_and_a_data_set_mounted_in_it_is_kept(expected):
    for folder in ("volume/lost+found", "out", "data"):
        Path(folder).mkdir(parents=True)
    Path("data/train.jsonl").write_text("mine")
    done = in_own_mounts(f"""
        mount --bind volume out; ws {INTO} out --scale 2
        rmdir out/lost+found; ws {FORCE} --scale 3
        mkdir out/data; mount --bind data out/data; ws {FORCE}
        test -f out/data/train.jsonl
    """)
    assert done.returncode == 0, done.stderr
    assert names("volume") == {"model.safetensors", "config.json", "data"} and names("data") == {"train.jsonl"}
    assert_same(load("volume"), expected)


def test_an_empty_working_folder_works_as_the_output(cli, expected, monkeypatch):
    Path("out").mkdir(), monkeypatch.chdir("out")
    cli("analogy --src ../src.safetensors --tuned ../tuned.safetensors --tgt ../tgt -o .")
    assert_same(load(Path.cwd()), expected)


def test_paths_that_lead_nowhere_are_explained(cli, expected):
    Path("loop").symlink_to("loop")
    for out in ("loop", "loop/inner"):
        assert "loop of symbolic links" in cli(f"analogy {MOVE} -o {out}", fails=True)
    for line in (f"analogy {MOVE} -o", "bank list", "bank init --base tgt"):
        assert "Did you mean ~/no-such-user?" in cli(f"{line} ~no-such-user/x", fails=True)
