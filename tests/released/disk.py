"""Reads and writes models with the safetensors library alone."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load, save_file

STORED = Path(__file__).resolve().parent / "stored"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Model:
    """A checkpoint or adapter in memory. `files` has the side files: parsed if they are JSON, and otherwise text."""

    tensors: dict[str, torch.Tensor]
    files: dict[str, object] = field(default_factory=dict)
    shards: int = 1


def stored_residual(name):
    return STORED / "residuals" / f"{name}.safetensors"


def write_model(path, model):
    """Write one file if the path ends in `.safetensors`, and otherwise a folder."""
    path = Path(path)
    if path.suffix == ".safetensors":
        contents, files = {path: model.tensors}, {}
    else:
        contents, files = _folder_contents(path, model)
    for file, tensors in contents.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
    for name, content in files.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(json.dumps(content) if name.endswith(".json") else content)
    return path


def _folder_contents(folder, model):
    """The tensors of each weights file, and the other files. `2_Dense/linear.weight` goes into `2_Dense`."""
    contents, shard_of = {}, {}
    for position, (name, tensor) in enumerate(model.tensors.items()):
        subfolder, _, own_name = name.rpartition("/")
        file = "adapter_model.safetensors" if "adapter_config.json" in model.files else "model.safetensors"
        if model.shards > 1:
            file = shard_of[name] = f"model-{position % model.shards + 1:05}-of-{model.shards:05}.safetensors"
        contents.setdefault(folder / subfolder / file, {})[own_name] = tensor
    index = {INDEX: {"weight_map": shard_of}} if shard_of else {}
    return contents, model.files | index


def read_model(path):
    """The inverse of `write_model`. Of a sharded folder, the index is checked and returned as its `weight_map`."""
    path = Path(path)
    if path.is_file():
        return Model(load(path.read_bytes()))
    tensors, files, file_of = {}, {}, {}
    for file in sorted(each for each in path.rglob("*") if each.is_file()):
        relative = file.relative_to(path)
        if file.suffix == ".safetensors":
            for own_name, tensor in load(file.read_bytes()).items():
                name = (relative.parent / own_name).as_posix()
                assert name not in tensors, f"{name} is stored twice in {path}"
                tensors[name], file_of[name] = tensor, file.name
        else:
            files[relative.as_posix()] = json.loads(file.read_text()) if file.suffix == ".json" else file.read_text()
    if INDEX in files:
        assert files[INDEX]["weight_map"] == file_of, f"The index of {path} does not describe its shards"
        files[INDEX] = file_of
    return Model(tensors, files)


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def residual_entries(path):
    """The header's entry for each tensor that a residual file changes."""
    return json.loads(read_metadata(path)["weightsurgery"])["residual"]["tensors"]
