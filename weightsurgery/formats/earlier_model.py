"""Tells the files of the model in an output folder, which `--force` replaces, from its owner's other files."""

import contextlib
import json
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

import safetensors

from weightsurgery.engine.staging_area import is_own_file
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.folder import read_index, read_small
from weightsurgery.model.loaded_files import declared_parts, is_setting, loaded_files
from weightsurgery.model.record import FILES_KEY

_SHARD_OR_VARIANT = r"(\.[bf]\w?\d\d|-\d+-of-\d+)*"
_STANDARD_WEIGHTS = re.compile(
    rf"((adapter_|diffusion_pytorch_)?model{_SHARD_OR_VARIANT}\.safetensors"
    rf"|(adapter_|pytorch_|diffusion_pytorch_)model{_SHARD_OR_VARIANT}\.bin"
    rf"|tf_model{_SHARD_OR_VARIANT}\.h5|flax_model{_SHARD_OR_VARIANT}\.msgpack)"
    r"(\.index(\.\w+)?\.json)?"
)
_TEMPLATES = "additional_chat_templates"


def is_standard_weights(name: str) -> bool:
    """Whether loaders look for weights, or their index, under this name."""
    return bool(_STANDARD_WEIGHTS.fullmatch(posixpath.basename(name)))


def model_files(folder: Path) -> set[str]:
    """The relative names of the model's files. There are none if the folder holds no model.

    They are those that the weights list as written with them, and those that a loader finds by their names.
    Further weights such as `best.pt`, a licence, or code that is not listed may be anyone's. A broken model is still
    one: whatever cannot be read only names no more files.
    """
    top = _names_in(folder, "")
    parts: set[str] = set()
    with contextlib.suppress(SurgeryError, OSError):
        parts = declared_parts(top, lambda name: read_small(folder / name))
    names = top.union(*(_names_in(folder, part) for part in parts))
    weights = set(filter(is_standard_weights, names))
    listed = {own for name in names if name.endswith(".safetensors") for own in _written_with(folder, name)}
    if not weights and not listed:
        return set()

    for index in [name for name in weights if name.endswith(".json")]:
        with contextlib.suppress(SurgeryError, OSError):
            weights |= {posixpath.join(posixpath.dirname(index), each) for each in read_index(folder / index).values()}
    settings = set(filter(is_setting, names | _names_in(folder, _TEMPLATES)))
    return weights | settings | (listed or _code(folder, names, parts))


def _names_in(folder: Path, part: str) -> set[str]:
    try:
        names = [posixpath.join(part, path.name) for path in (folder / part).iterdir()]
    except (OSError, ValueError):
        return set()
    return {name for name in names if is_own_file(folder, name)}


def _written_with(folder: Path, name: str) -> list[str]:
    """The files that a safetensors file lists. A copy under another name is not among them, and speaks for none."""
    try:
        with safetensors.safe_open(folder / name, "numpy") as file:
            listed = json.loads((file.metadata() or {}).get(FILES_KEY, "[]"))
    except (safetensors.SafetensorError, OSError, ValueError, RecursionError):
        return []
    return [each for each in listed if isinstance(each, str)] if isinstance(listed, list) and name in listed else []


def _code(folder: Path, names: Collection[str], parts: Collection[str]) -> set[str]:
    """The modules that the model's configs name, and those that these import."""
    try:
        reached = loaded_files(names, lambda name: read_small(folder / name), parts)
    except (SurgeryError, OSError):
        return set()
    return {name for name in reached if name.endswith(".py")}
