"""Opens a weights file, and a folder with its shards, side files and further weights."""

import posixpath
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from weightsurgery.errors import SurgeryError, need, refuse_all
from weightsurgery.formats import folder
from weightsurgery.formats.contents import contents
from weightsurgery.formats.safetensors.reader import first_bytes, read_safetensors
from weightsurgery.formats.torch_file import Chosen, is_pickle, read_pickle
from weightsurgery.model import configs
from weightsurgery.model.model import Model
from weightsurgery.model.names import ending_of, part_of
from weightsurgery.model.record import FILES_KEY, RECORD_KEY
from weightsurgery.tensors.arrays import wrap_all
from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.tensor import Tensor

_STANDARD_INDEX = "model.safetensors.index.json"
_PARAMETER = re.compile(r"\.|weight|bias")


def open_file(path: Path, key: str | None = None) -> Model:
    """`key` chooses among the state dicts of a torch file."""
    is_torch_file, file = is_pickle(path), OpenFile(path)
    if is_torch_file:
        return _of_torch_file(file, read_pickle(path, key))
    if key is not None:
        raise SurgeryError(f"{path} is not a torch file, so it has no state dict under {key!r}. Name it alone.")
    tensors, metadata = read_safetensors(file)
    # safetensors' save_model lists the tied names that it left out, each with the name that it kept.
    aliases = {name: kept for name, kept in metadata.items() if kept in tensors and "." in name}
    return replace(_of_file(file, tensors), metadata=metadata, aliases=aliases)


def _of_torch_file(file: OpenFile, chosen: Chosen) -> Model:
    tensors, aliases = wrap_all(chosen.state, str(file.path))
    return replace(_of_file(file, tensors), aliases=aliases, notes=chosen.notes)


def _of_file(file: OpenFile, tensors: dict[str, Tensor]) -> Model:
    return Model(str(file.path), file.path.stem, "file", tensors, paths=(file.path,), opened=(file,))


def open_folder(path: Path, label: str, name: str, weights: str | None = None) -> Model:
    found = contents(path, weights)
    main = _open_shards(found.weights, label) if found.weights else Model(label, name, "folder", {})
    model, unused = main, list(found.left)
    for file_name, file in found.further.items():
        is_doubtful = file_name in found.doubtful
        part = _further_weights(file, label, in_folder="/" in file_name, is_doubtful=is_doubtful)
        may_be_a_copy = "/" not in file_name and not file_name.startswith("adapter.")  # Those are MMS's languages.
        if part is None or (may_be_a_copy and _is_copy(part, main.tensors)) or (is_doubtful and _is_no_part(part)):
            unused.append(file_name)
        else:
            model = _with_part(model, part, file_name)
    homes = {posixpath.dirname(each) or each for each in found.doubtful}
    if not model.paths:
        raise folder.no_weights(path, label)
    dropped = {posixpath.dirname(each) for each in found.further if each in unused} - {""}
    files = {own: folder.read_small(file) for own, file in found.settings.items() if part_of(own) not in dropped}
    if "transformers_weights" in (config := configs.config_of(files, label)):  # An output has the standard name.
        files = configs.with_config(files, {key: config[key] for key in config if key != "transformers_weights"})
        renamed = {key: "model.safetensors" for key in main.tensors if not main.indexes}
        indexes = [_STANDARD_INDEX if index in main.indexes else index for index in model.indexes]
        model = replace(model, shards={**model.shards, **renamed}, indexes=tuple(indexes))
    adapter = None
    if found.adapter:
        adapter = replace(open_file(found.adapter), nearby={"adapter_config.json": files.pop("adapter_config.json")})
    return replace(
        model,
        label=label,
        name=name,
        files=files,
        extras=found.licences,
        adapter=adapter,
        doubtful=frozenset(homes),
        left=tuple(sorted(each for each in unused if path / each not in model.paths)),
        paths=(path, *model.paths, *found.settings.values(), *found.licences.values()),
    )


def _open_shards(weights: Path, label: str) -> Model:
    """One file, or all that an index names."""
    listed = folder.read_index(weights) if weights.name.endswith(".index.json") else {}
    paths = {shard: weights.with_name(shard) for shard in sorted(set(listed.values())) or [weights.name]}
    refuse_all(
        [f"{label} is missing the shard {shard}. Fetch it again." for shard in paths if not paths[shard].exists()]
    )
    parts = {shard: open_file(path) for shard, path in paths.items()}
    refuse_all(
        [
            f"{weights} puts {tensor} in {shard}, which does not hold it. Fetch or save the model again."
            for tensor, shard in listed.items()
            if tensor not in parts[shard].tensors
        ]
    )
    homes = {key: shard for shard, part in parts.items() for key in part.tensors if listed.get(key, shard) == shard}
    written = {shard: _as_safetensors(shard) for shard in parts}
    return Model(
        label,
        weights.stem,
        "folder",
        {key: parts[shard].tensors[key] for key, shard in homes.items()},
        shards={key: written[shard] for key, shard in homes.items()},
        indexes=(_as_safetensors(weights.name.removesuffix(".index.json")) + ".index.json",) if listed else (),
        metadata=next(iter(parts.values())).metadata,
        aliases={alias: kept for part in parts.values() for alias, kept in part.aliases.items()},
        paths=(weights, *paths.values()),
        opened=tuple(file for part in parts.values() for file in part.opened),
        notes=tuple(note for part in parts.values() for note in part.notes),
    )


def _as_safetensors(file: str) -> str:
    return re.sub(r"^pytorch_", "", Path(file).with_suffix(".safetensors").name)


def _further_weights(path: Path, label: str, *, in_folder: bool, is_doubtful: bool) -> Model | None:
    """None for a file that holds no weights. One that is known to be the model's must be readable."""
    head, is_torch_file = first_bytes(path), is_pickle(path)
    if is_torch_file:
        need("torch", extra="torch", purpose=f"Reading {path}, which may hold weights of the model,")
    elif not in_folder and head[8:9] != b"{" and head and not head.startswith(b"version https://git-lfs"):
        return None
    try:
        if in_folder:
            return _open_shards(path, label)
        part = _open_unnested(path) if is_torch_file else open_file(path)
    except SurgeryError:
        if is_doubtful:
            return None
        raise
    return replace(part, shards=dict.fromkeys(part.tensors, path.name))


def _open_unnested(path: Path) -> Model:
    file, chosen = OpenFile(path), read_pickle(path)
    if chosen.key:
        raise SurgeryError(f"{path} nests its weights, so it cannot be written back. Save the state dict alone.")
    return _of_torch_file(file, chosen)


def _is_copy(part: Model, main: Collection[str]) -> bool:
    endings = {ending_of(name) for name in main}
    return 2 * sum(ending_of(name) in endings for name in part.tensors) > len(part.tensors)


def _is_no_part(part: Model) -> bool:
    """Whether a file holds data, an adapter, or a command's output."""
    is_an_output = RECORD_KEY in part.metadata and FILES_KEY not in part.metadata
    is_an_adapter = any(".lora_" in name for name in part.tensors)
    return is_an_output or is_an_adapter or not any(map(_PARAMETER.search, part.tensors))


def _with_part(model: Model, part: Model, file_name: str) -> Model:
    """A part's tensors are named after its folder, or else after its file."""
    home = posixpath.dirname(file_name)
    prefix = f"{home or file_name}/"
    return replace(
        model,
        tensors={**model.tensors, **{prefix + key: tensor for key, tensor in part.tensors.items()}},
        shards={**model.shards, **{prefix + key: posixpath.join(home, shard) for key, shard in part.shards.items()}},
        indexes=(*model.indexes, *(prefix + index for index in part.indexes)),
        aliases={**model.aliases, **{prefix + alias: prefix + kept for alias, kept in part.aliases.items()}},
        paths=(*model.paths, *part.paths),
        opened=(*model.opened, *part.opened),
    )
