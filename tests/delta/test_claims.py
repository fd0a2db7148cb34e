"""A residual knows every value of its source, and a bank every byte of its own."""

from pathlib import Path

import pytest

import weightsurgery as ws
from tests.builders import nudged, refused, save, weights

SOURCE = weights(0, {"table.weight": (4000, 64)})


def with_one_row_tuned():
    tuned = {"table.weight": SOURCE["table.weight"].clone()}
    tuned["table.weight"][3950] += 1
    return tuned


@pytest.mark.parametrize("kind", ["dense", "lora"])
def test_a_residual_is_refused_on_its_own_result(cli, kind):
    save("src.safetensors", SOURCE), save("tuned.safetensors", with_one_row_tuned())
    ws.extract(base="src.safetensors", tuned="tuned.safetensors", kind=kind, out="r.safetensors")
    refused(cli, "apply --base tuned.safetensors --residual r.safetensors", "table.weight", "source")
    refused(cli, "merge --method ties --base tuned.safetensors r.safetensors", "table.weight", "source")
    assert ws.apply("r.safetensors", base={"table.weight": SOURCE["table.weight"].bfloat16()}).changed == 1


def test_a_bank_with_a_damaged_source_builds_nothing():
    bank = ws.Bank.init("bank", base=SOURCE)
    bank.add(with_one_row_tuned(), name="row")
    with Path("bank/source.safetensors").open("r+b") as file:
        file.seek(-9000, 2)
        file.write(bytes(4))
    with pytest.raises(ws.SurgeryError, match=r"source\.safetensors is corrupt"):
        bank.build(target=nudged(SOURCE, 1))


def test_an_update_below_bfloat16s_precision_is_not_applied_twice():
    source = {name: tensor.bfloat16().float() for name, tensor in SOURCE.items()}
    tuned = {name: tensor * 1.0005 for name, tensor in source.items()}
    with pytest.raises(ws.SurgeryError, match="source"):
        ws.apply(ws.extract(base=source, tuned=tuned).residual, base=tuned)
