"""Banks: one source with many residuals."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import weightsurgery as ws
from tests.builders import assert_same, load, nudged, save, snapshot, tuned_as, weights
from weightsurgery.delta import layer
from weightsurgery.formats import bank as bank_format

KINDS = ("svft", "lora", "dense")


@pytest.fixture
def bank(cli):
    source = weights()
    save("src.safetensors", source), save("tgt.safetensors", nudged(source, 1))
    for kind in KINDS:
        ws.extract(base=source, tuned=tuned_as(kind, source), kind=kind, out=f"{kind}.safetensors")
    cli("bank init bank --base src.safetensors")
    cli("bank add bank svft.safetensors lora.safetensors dense.safetensors")
    return ws.Bank("bank")


def teleported(kind):
    return ws.teleport(f"{kind}.safetensors", source="src.safetensors", target=load("tgt.safetensors")).state_dict


def test_a_moved_bank_builds_what_teleport_does_without_the_source(cli, bank):
    expected = {kind: teleported(kind) for kind in KINDS}
    Path("src.safetensors").unlink(), shutil.move("bank", "elsewhere")
    listed = json.loads(cli("bank list elsewhere --json").stdout)["residuals"]
    assert {each["name"]: each["kind"] for each in listed} == {kind: kind for kind in KINDS}
    cli("bank build elsewhere --all --each --tgt tgt.safetensors -o each")
    for kind in KINDS:
        cli(f"bank build elsewhere {kind} --tgt tgt.safetensors")
        (
            assert_same(load(f"tgt+{kind}.safetensors"), expected[kind]),
            assert_same(load(f"each/{kind}.safetensors"), expected[kind]),
        )
    assert "tall.weight" in cli("bank show elsewhere svft").stdout


@pytest.mark.parametrize("method", ["task_arithmetic", "ties"])
def test_building_several_is_merging_their_teleports(bank, method):
    target = load("tgt.safetensors")
    expected = ws.merge([teleported(kind) for kind in KINDS], method=method, base=target).state_dict
    assert_same(bank.build(KINDS, target=target, method=method).state_dict, expected, 1e-5)


def test_alignment_is_computed_once_for_all_residuals(bank, monkeypatch):
    bank.add("svft.safetensors", name="again")
    calls, decompose = [], layer.gauge_fixed_svd
    monkeypatch.setattr(layer, "gauge_fixed_svd", lambda *a, **k: calls.append(1) or decompose(*a, **k))
    bank.build(["svft", "again"], target="tgt.safetensors", each=True, emit="residual")
    assert len(calls) == 4
    assert_same(ws.apply("tgt+again.safetensors", base=load("tgt.safetensors")).state_dict, teleported("svft"), 1e-6)


def test_any_name_is_safe(cli, bank):
    names = ["../up", "a/b c", "автобус", "Bus", "bus", ".", "x" * 400, "CON\n"]
    for name in names:
        cli("bank add bank lora.safetensors --name", name)
    outside = {path for path in snapshot() if not path.startswith("bank/")}
    assert len(bank.build(names, target="tgt.safetensors", each=True, out="out")) == len(names)
    assert len({path.name.casefold() for path in Path("out").iterdir()}) == len(names)
    assert {path for path in snapshot() if not path.startswith(("bank/", "out/"))} == outside
    cli("bank remove bank", *names)
    assert len(bank.list()["residuals"]) == len(list(Path("bank/residuals").iterdir())) == 3


def test_mistakes_change_nothing(cli, bank):
    ws.extract(base="tgt.safetensors", tuned="src.safetensors", out="foreign.safetensors")
    shutil.copy("lora.safetensors", "fine.safetensors")
    before = snapshot("bank")
    assert "another source" in cli("bank add bank fine.safetensors foreign.safetensors", fails=True)
    assert "--force" in cli("bank add bank lora.safetensors", fails=True)
    assert "Nearest: svft" in cli("bank remove bank lora svtf", fails=True)
    assert "already exists" in cli("bank init bank --base tgt.safetensors", fails=True)
    assert "input" in cli("bank build bank lora --tgt tgt.safetensors --force -o bank/source.safetensors", fails=True)
    assert snapshot("bank") == before
    cli("bank add bank dense.safetensors --name lora --force")
    assert bank.show("lora")["kind"] == "dense" and len(list(Path("bank/residuals").iterdir())) == 3


def test_verify_finds_a_flipped_byte_in_any_file(cli, bank):
    for path in Path("bank").rglob("[!.]*.*"):
        content = path.read_bytes()
        path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
        assert path.name in cli("bank verify bank", fails=True)
        path.write_bytes(content)
    assert bank.verify() == 4


def test_concurrent_adds_lose_nothing(bank):
    line = [sys.executable, "-m", "weightsurgery", "bank", "add", "bank", "lora.safetensors", "-q", "--name"]
    assert [run.wait() for run in [subprocess.Popen([*line, str(index)]) for index in range(6)]] == [0] * 6
    assert bank.verify() == 10


def test_a_crash_before_the_manifest_leaves_the_bank_valid(bank):
    crash = (
        f"import os, {bank_format.__name__} as b, weightsurgery as ws; b.BankManifest.write = lambda _: os._exit(9); "
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", crash + "ws.Bank('bank').add('dense.safetensors', name='svft', force=True)"]
        ).returncode
        == 9
    )
    assert bank.verify() == 4 and bank.show("svft")["kind"] == "svft"
    bank.add("dense.safetensors", name="later")


def test_a_narrowed_bank():
    source = weights()
    bank, target, tuned = (
        ws.Bank.init("bank", base=source, include="tall.*"),
        nudged(source, 1),
        nudged(source, 2, only=["tall.weight"]),
    )
    assert load("bank/source.safetensors").keys() == {"tall.weight", "tall.bias"}
    bank.add(tuned, name="tall")
    assert_same(
        bank.build("tall", target=target).state_dict, ws.teleport(source=source, target=target, tuned=tuned).state_dict
    )
    with pytest.raises(ws.SurgeryError, match="left out"):
        bank.add(nudged(source, 3), name="all")


def test_a_narrowed_bank_notices_the_smallest_change_outside():
    source = weights(shapes={"kept": (4, 4), "table": (1000, 32)})
    tuned = nudged(source, 1, only=["kept"])
    tuned["table"][123, 4] += 1e-4
    with pytest.raises(ws.SurgeryError, match="left out"):
        ws.Bank.init("bank", base=source, include="kept").add(tuned)


def test_a_foreign_checkpoint_is_not_added(bank):
    with pytest.raises(ws.SurgeryError, match="other"):
        bank.add([save("other.safetensors", weights(shapes={"elsewhere.weight": (3, 5)}))])
    assert len(bank.list()["residuals"]) == len(KINDS)


@pytest.mark.parametrize(
    "option", [{"dry_run": True}, {"rank": 2}, {"dtype": "float16"}, {"out": "elsewhere"}], ids=str
)
def test_adding_refuses_options_that_it_does_not_honour(option):
    (name,), bank = option, ws.Bank.init("bank", base=weights())
    with pytest.raises(ws.SurgeryError, match=f"no option '{name}'"):
        bank.add(nudged(weights(), 1), name="bus", **option)
    assert not bank.list()["residuals"]
