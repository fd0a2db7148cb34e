"""No copy is more readable than its original."""

import os
from pathlib import Path

import pytest

from tests.builders import save_folder, trio
from weightsurgery.engine.permissions import Access, restrict
from weightsurgery.engine.staging import Destination


@pytest.fixture(autouse=True)
def models(in_scratch_folder):
    previous = os.umask(0o022)
    for name, state in zip(("src", "tgt", "tuned"), trio(), strict=True):
        save_folder(name, state, files={"config.json": {}, "chat_template.jinja": "plain", "LICENSE": "text"})
        Path(name, "model.safetensors").chmod(0o644)
    Path("tuned/chat_template.jinja").write_text("private")
    yield
    os.umask(previous)


def modes(path):
    files = [each for each in (Path(path), *Path(path).rglob("*")) if each.is_file() and each.name != ".lock"]
    return {each.name: each.stat().st_mode & 0o777 for each in files}


def test_a_side_file_follows_those_of_its_name_and_weights_follow_weights(cli):
    Path("tuned/chat_template.jinja").chmod(0o600), Path("src/model.safetensors").chmod(0o640)
    cli("analogy --src src --tuned tuned --tgt tgt -o out")
    expected = {"chat_template.jinja": 0o600, "model.safetensors": 0o640, "config.json": 0o644, "LICENSE": 0o644}
    assert modes("out") == expected


@pytest.mark.parametrize("private", ["tuned", "tuned/model.safetensors", "tuned/chat_template.jinja"])
@pytest.mark.parametrize("form", ["-o update.safetensors", "--rank 2 --emit peft -o update"])
def test_a_private_input_stays_private_through_a_residual_or_adapter(cli, private, form):
    Path(private).chmod(0o700)
    cli(f"extract --base src --tuned tuned {form}")
    update = form.split()[-1]
    cli(f"analogy --src src --residual {update} --tgt tgt -o out")
    assert {mode for name, mode in modes(update).items() if name.endswith(".safetensors")} == {0o600}
    assert set(modes("out").values()) == {0o600}


def test_a_bank_follows_its_source(cli):
    Path("src/model.safetensors").chmod(0o640)
    cli("bank init bank --base src"), cli("bank add bank tuned")
    assert set(modes("bank").values()) == {0o640}


def test_another_group_gets_only_what_others_had():
    file = Path("tgt/LICENSE")
    restrict(file, [Access(file.stat().st_gid + 1, group=0o4, others=0)])
    assert modes(file) == {"LICENSE": 0o600}


def test_a_draft_lies_in_a_folder_that_only_its_owner_can_enter():
    with Destination(Path("out.txt")).staged() as draft:
        draft.write_text("private")
        assert draft.parents[1].stat().st_mode & 0o777 == 0o700
