"""Only what a loader reads travels."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import weightsurgery as ws
from tests.builders import both_ways, load, move, nudged, save, save_folder, snapshot, weights

PRIVATE = {
    "train.py": "SECRET",
    "wandb_config.json": {"key": "SECRET"},
    "hf_token.txt": "SECRET",
    "credentials.json": {"key": "SECRET"},
    "vocab_of_patients.csv": "SECRET",
    "README.md": "SECRET",
    "word2vec.model": "SECRET",
    "license_key.txt": "SECRET",
    ".env": "SECRET",
    "venv/site.py": "SECRET",
    "data/config.json": {"key": "SECRET"},
    "checkpoint-9/tokenizer_config.json": {"key": "SECRET"},
}


def folders(**files):
    for seed, name in enumerate(("src", "tgt", "tuned")):
        save_folder(name, nudged(weights(), seed), files={"config.json": {}, **files.get(name, {})})


def leaks():
    made = {name: data for name, data in snapshot().items() if Path(name).parts[0] not in ("src", "tgt", "tuned")}
    assert made
    return [name for name, data in made.items() if b"SECRET" in data]


def test_nothing_private_enters_any_output():
    folders(src=PRIVATE, tgt=PRIVATE | {"LICENSE": "free"}, tuned=dict.fromkeys(PRIVATE, "SECRET too"))
    torch.save({"SECRET": torch.ones(3)}, "tuned/features.pt")
    torch.save({"SECRET.weight": torch.ones(3)}, "tuned/optimizer.pt")
    save("tuned/discriminator.safetensors", {"SECRET.weight": torch.ones(3)})
    save_folder("tuned/teacher", {"SECRET.weight": torch.ones(3)}, files={"config.json": {"model_type": "SECRET"}})
    save_folder("tgt/old", {"SECRET.weight": torch.ones(3)}, files={"config.json": {"model_type": "SECRET"}})
    notes = move("tuned").notes
    ws.extract(base="src", tuned="tuned", out="residual.safetensors")
    ws.extract(base="src", tuned="tuned", rank=2, emit="peft", out="adapter")
    ws.Bank.init("bank", base="src").add("tuned")
    assert not leaks()
    assert {path.name for path in Path("out").iterdir()} == {"config.json", "model.safetensors", "LICENSE"}
    assert len(notes) == 1 and "credentials.json" in notes[0] and "features.pt" in notes[0]


def test_an_access_token_in_a_config_stays_out_of_a_residual():
    folders(tuned={"tokenizer_config.json": {"token": "hf_SECRET", "eos_token": "end"}})
    ws.extract(base="src", tuned="tuned")
    assert not leaks()


@both_ways
def test_code_travels_as_far_as_a_config_reaches(way):
    code = {
        "config.json": {"auto_map": {"AutoModel": "owner/name--modeling.Net"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Slow", None]}},
        "modeling.py": "from .blocks import Block\nfrom . import (\n    rotary,\n)\n",
        "blocks.py": "from .kernels.fast import add",
        "kernels/__init__.py": "",
        "kernels/fast.py": "",
        "rotary.py": "",
        "words.py": "VOCAB_FILES_NAMES = {'ranks': 'ranks.txt'}\nprint('hf_token.txt')\n"
        "if __name__ == '__main__': open('a.npy')",
        "ranks.txt": "a 1",
    }
    folders(tuned=code | {"train.py": "from .modeling import Net", "hf_token.txt": "", "a.npy": ""})
    move(way)
    assert set(snapshot("out")) == {f"out/{name}" for name in (*code, "model.safetensors")}


def test_private_files_in_a_stored_residual_are_not_unpacked():
    folders()
    path = ws.extract(base="src", tuned="tuned", out="residual.safetensors").out
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    held = {f"after/{name}": torch.tensor(list(b"{}"), dtype=torch.uint8) for name in ("train.py", "wandb_config.json")}
    save(path, load(path) | held, metadata)
    assert "train.py" in " ".join(ws.apply(path, base="src", out="out").notes)
    assert set(snapshot("out")) == {"out/config.json", "out/model.safetensors"}


@pytest.mark.parametrize("named", [False, True])
def test_the_weights_are_those_that_transformers_takes(named):
    folders()
    wanted = nudged(weights(), 7)
    save_folder("tuned", weights(8), shards=2)
    save(f"tuned/{'chosen' if named else 'model'}.safetensors", wanted)
    if named:
        Path("tuned/config.json").write_text(json.dumps({"transformers_weights": "chosen.safetensors"}))
    ws.analogy(source="src", target="src", tuned="tuned", out="out")
    assert all(load("out")[name].equal(tensor) for name, tensor in wanted.items())
    assert "transformers_weights" not in Path("out/config.json").read_text()


def test_two_new_lists_of_modules_are_refused():
    lists = {"src": [""], "tgt": ["", "2_Normalize"], "tuned": ["", "2_Dense"]}
    folders(**{name: {"modules.json": [{"path": path} for path in paths]} for name, paths in lists.items()})
    with pytest.raises(ws.SurgeryError, match="list of modules"):
        move("tuned")
