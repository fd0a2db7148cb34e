"""Which file of a checkpoint each tensor goes into."""

import posixpath
import re
from collections.abc import Iterable

from weightsurgery.model.configs import CONFIG, Files
from weightsurgery.model.model import Model
from weightsurgery.model.names import part_of

_FILE = re.compile(r"\w[\w .+-]*\.(safetensors|bin|pt|pth|ckpt)")
_MODULE = re.compile(r"\d+_\w+")


def place(names: Iterable[str], target: Model, files: Files) -> dict[str, str]:
    """The target's tensors stay where they are. A new one goes into the last file of the part that it belongs to.

    `files` are the output's side files. Outside a folder, the one file has an empty name.
    """
    if target.form != "folder":
        return dict.fromkeys(names, "")
    last = {prefix_in(shard, name): shard for name, shard in sorted(target.shards.items(), key=lambda item: item[1])}
    return {name: target.shards.get(name) or _for_new(name, last, files) for name in names}


def _for_new(name: str, last: dict[str, str], files: Files) -> str:
    part = part_of(name)
    if f"{part}/" in last:
        return last[f"{part}/"]
    if _FILE.fullmatch(part):
        return part
    if _MODULE.fullmatch(part) or f"{part}/{CONFIG}" in files:
        is_of_diffusers = b'"_diffusers_version"' in files.get(f"{part}/{CONFIG}", b"")
        return f"{part}/{'diffusion_pytorch_' * is_of_diffusers}model.safetensors"
    return last.get("", "model.safetensors")


def prefix_in(file: str, name: str) -> str:
    """What a tensor's name has in front of its name in that file."""
    prefix = f"{posixpath.dirname(file) or file}/"
    return prefix if file and name.startswith(prefix) else ""
