"""Banks that the release wrote can still be read, built from and added to."""

import json
import shutil

import pytest
import torch

import weightsurgery as ws
from tests.released.adapters import ADAPTERS
from tests.released.checks import assert_model
from tests.released.disk import STORED, read_model, stored_residual
from tests.released.equations import adapter_contents, added, residual_updates, teleported
from tests.released.models import MODELS
from weightsurgery.nn import LiveBank

SOURCE, TARGET = MODELS["net.safetensors"].tensors, MODELS["net-target.safetensors"].tensors
NAMES = {
    "bank": ["band", "net-lora", "Bus / night"],
    "bank-narrowed": ["net-up-only"],
    "bank-classes": ["detr-bus", "detr-van"],
}


def copy_of(name):
    return ws.Bank(shutil.copytree(STORED / name, name))


def updates_of(tuned):
    return {name: tensor.double() - SOURCE[name] for name, tensor in MODELS[tuned].tensors.items()}


def target_with(*fine_tunes):
    """The target with each of these sets of updates teleported to it."""
    tensors = TARGET
    for updates in fine_tunes:
        moved = {name: teleported(update, source=SOURCE[name], target=TARGET[name]) for name, update in updates.items()}
        tensors = added(tensors, moved)
    return tensors


@pytest.mark.parametrize("folder", NAMES)
def test_a_bank_lists_shows_and_verifies(folder, cli):
    bank, manifest = copy_of(folder), json.loads((STORED / folder / "bank.json").read_text())
    listed = json.loads(cli(f"bank list {folder} --json").stdout)
    assert sorted(entry["name"] for entry in listed["residuals"]) == sorted(NAMES[folder])
    for entry in manifest["residuals"]:
        shown = bank.show(entry["name"])
        assert {key: shown[key] for key in entry} == entry
        assert len(shown["tensor_names"]) == entry["tensors"]
    assert bank.verify() == len(list((STORED / folder).rglob("*.safetensors")))


def test_verify_finds_a_changed_byte(tmp_path):
    bank = copy_of("bank")
    (file,) = tmp_path.glob("bank/residuals/band-*")
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    with pytest.raises(ws.SurgeryError, match="band"):
        bank.verify()


def test_a_bank_builds_the_sum_of_its_teleports(inputs):
    out = copy_of("bank").build(target=inputs / "net-target.safetensors", out="out").out
    band = residual_updates(stored_residual("band"), SOURCE)
    lora, _, _ = adapter_contents(ADAPTERS["net-lora"])
    assert_model(out, target_with(band, lora, updates_of("net-tuned.safetensors")), tolerance=1e-5)


@pytest.mark.parametrize(
    ("folder", "old", "tuned"),
    [("bank", "Bus / night", "net-tuned.safetensors"), ("bank-narrowed", "net-up-only", "net-up-only.safetensors")],
)
def test_a_bank_takes_another_fine_tune(folder, old, tuned, inputs):
    copy_of(folder).add([inputs / "net-second-up-only.safetensors"], name="second")
    bank = ws.Bank(folder)
    bank.verify()
    assert sorted(entry["name"] for entry in bank.list()["residuals"]) == sorted([*NAMES[folder], "second"])
    out = bank.build([old, "second"], target=inputs / "net-target.safetensors", out="out").out
    assert_model(out, target_with(updates_of(tuned), updates_of("net-second-up-only.safetensors")), tolerance=1e-5)


def test_a_narrowed_bank_refuses_a_change_to_what_it_left_out(inputs):
    with pytest.raises(ws.SurgeryError, match=r"blocks\.1"):
        copy_of("bank-narrowed").add([inputs / "net-tuned.safetensors"])


def test_a_bank_of_classes_keeps_their_labels(inputs):
    bank, van = copy_of("bank-classes"), MODELS["detr-van"]
    assert_model(
        bank.build(["detr-van"], target=inputs / "detr", out="van").out, van.tensors, van.files, tolerance=1e-6
    )
    both = read_model(bank.build(target=inputs / "detr-target", out="both").out)
    assert both.files["config.json"]["id2label"] == {"0": "person", "1": "car", "2": "bus", "3": "van"}


def test_a_bank_switches_a_live_model():
    def linear(inputs, outputs, *, bias=False):
        return torch.nn.Linear(inputs, outputs, bias=bias)

    blocks = [{"up": linear(6, 14, bias=True)}, {"down": linear(14, 6), "attn": linear(6, 6)}, {"up": linear(6, 14)}]
    model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList(map(torch.nn.ModuleDict, blocks)), "out": linear(6, 3)})
    model.load_state_dict(TARGET)
    copy_of("bank")
    with LiveBank(model, "bank").using("band"):
        expected = target_with(residual_updates(stored_residual("band"), SOURCE))
        torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(dict(model.state_dict()), TARGET, rtol=0, atol=0)
