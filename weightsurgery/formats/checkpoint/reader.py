"""Opens a checkpoint from whatever the user named: a file, a folder, a Hub id or a state dict."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from weightsurgery.errors import SurgeryError, nearest
from weightsurgery.formats import folder, hub
from weightsurgery.formats.checkpoint.folders import open_file, open_folder
from weightsurgery.formats.checkpoint.real_values import as_floats
from weightsurgery.model.model import Model
from weightsurgery.options import PathLike
from weightsurgery.tensors.arrays import StateDict, is_torch, wrap_all

ModelLike = PathLike | StateDict | Model


def open_weights(what: ModelLike, role: str) -> Model:
    """Open any kind of weights, reading only headers and side files. `role` names a state dict in messages."""
    if isinstance(what, Model):
        return what
    if isinstance(what, Mapping):
        tensors, aliases = wrap_all(what, f"the {role}")
        in_torch = any(map(is_torch, what.values()))
        checkpoint = Model(f"the {role}", role, "torch" if in_torch else "numpy", tensors, aliases=aliases)
    elif isinstance(what, str | os.PathLike) and os.fspath(what):
        checkpoint = _open_named(what)
    else:
        raise SurgeryError(f"The {role} must be a path, a Hub id or a state dict, not {what!r:.60}.")
    if not checkpoint.tensors:
        raise SurgeryError(f"{checkpoint.label} holds no tensors.")
    return as_floats(checkpoint)


def _open_named(what: PathLike) -> Model:
    text = os.fspath(what)
    path = Path(os.path.expanduser(text))  # noqa: PTH111  Unlike Path's, it leaves an unknown ~user as it is.
    if path.is_dir():
        whole = Path(os.path.abspath(path))  # noqa: PTH100  Symlinks keep their names.
        cached = re.search(r"/models--([^/]+)/snapshots/\w+$", whole.as_posix())
        return open_folder(path, text, cached[1].replace("--", "/") if cached else whole.name)
    if path.name.endswith(".index.json") and path.exists():
        return open_folder(path.parent, text, path.resolve().parent.name, path.name)
    if path.exists():
        beside = (path.with_name(name) for name in ("config.json", "adapter_config.json"))
        standard = folder.goes_with_its_folder(path.name)
        nearby = {file.name: folder.read_small(file) for file in beside if standard and file.is_file()}
        return replace(open_file(path), label=text, nearby=nearby)
    file, _, key = str(path).rpartition(":")
    if Path(file).is_file():
        return replace(open_file(Path(file), key), label=text)
    if isinstance(what, str) and hub.could_be_id(text):
        return open_folder(hub.download(text), text, text.partition("@")[0])
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = f" Nearest there: {nearest(path.name, siblings)}." if siblings else ""
    raise SurgeryError(f"{text}: no such file or folder.{hint}")
