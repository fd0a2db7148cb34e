"""`inspect` lists every file inside a residual, an adapter or a bank, such as those that an old release stored."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open

from tests.builders import load, save, trio
from weightsurgery.formats.bank import SIDE, BankManifest, checksum

PRIVATE = ["train.py", *(f"venv/lib/site-packages/a_package_with_a_long_name/part{index}.py" for index in range(9))]


def content():
    return torch.tensor(list(b"TOKEN = 1"), dtype=torch.uint8)


def store_in(path, tensors=(), metadata=()):
    with safe_open(path, "pt") as file:
        own = file.metadata()
    kept = {name: tensor.clone() for name, tensor in load(path).items()}
    save(path, kept | {name: content() for name in tensors}, own | dict.fromkeys(metadata, "TOKEN = 1"))


def assert_lists(cli, path, names):
    assert json.loads(cli(f"inspect {path} --json --html page.html").stdout)["side_files"] == sorted(names)
    text, page = cli(f"inspect {path}").stdout, Path("page.html").read_text()
    assert all(name in text and name in page for name in names)


def test_a_residual(cli):
    trio()
    cli("extract --base src.safetensors --tuned tuned.safetensors -o r.safetensors")
    store_in("r.safetensors", ["before/old.py", *(f"after/{name}" for name in PRIVATE)])
    assert_lists(cli, "r.safetensors", ["old.py", *PRIVATE])


def test_an_adapter(cli):
    trio()
    cli("extract --base src.safetensors --tuned tuned.safetensors --rank 50 --emit peft -o adapter")
    store_in("adapter/adapter_model.safetensors", metadata=[f"weightsurgery/{name}" for name in PRIVATE])
    Path("adapter/wandb_config.json").write_text("{}")
    assert_lists(cli, "adapter", ["wandb_config.json", *PRIVATE])


def test_a_bank(cli):
    trio()
    cli("bank init bank --base src.safetensors"), cli("bank add bank tuned.safetensors")
    bank = BankManifest.read(Path("bank"))
    store_in(f"bank/{bank.entry('tuned')['file']}", [f"after/{name}" for name in PRIVATE])
    save(f"bank/{SIDE}", {"pretrain.py": content()})
    files = bank.source["files"] | {SIDE: checksum(Path("bank", SIDE))}
    replace(bank, source=bank.source | {"files": files}).write()
    assert_lists(cli, "bank", ["pretrain.py", *PRIVATE])
    assert json.loads(cli("inspect bank --json").stdout)["members"] == [{"name": "tuned", "side_files": PRIVATE}]
