"""Small checkpoints on disk, written and read by the safetensors library."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.builders.states import nudged, weights


def save(path, state, metadata=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, path, metadata)
    return Path(path)


def save_folder(path, state, shards=1, files=None):
    path = Path(path)
    names = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: names[index % shards] for index, name in enumerate(state)}
    for shard in names:
        save(path / shard, {name: state[name] for name in state if homes[name] == shard}, {"format": "pt"})
    index = {"model.safetensors.index.json": {"weight_map": homes}} if shards > 1 else {}
    for name, content in {**index, **(files or {})}.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def load(path):
    path = Path(path)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def trio(source=None, amount=0.1):
    """Writes src, tgt and tuned files, and returns their tensors."""
    source = source or weights()
    states = source, nudged(source, 1, amount), nudged(source, 2, amount)
    for name, state in zip(("src", "tgt", "tuned"), states, strict=True):
        save(f"{name}.safetensors", state)
    return states


MOVE = "--src src.safetensors --tgt tgt.safetensors --tuned tuned.safetensors -o out.safetensors"


def snapshot(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))
