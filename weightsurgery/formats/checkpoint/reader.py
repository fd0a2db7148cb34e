"""Opens a checkpoint from whatever the user named: a file, a folder, a Hub id or a state dict."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from weightsurgery.errors import SurgeryError, nearest, quantized, refuse_all
from weightsurgery.formats import folder, hub
from weightsurgery.formats.safetensors.reader import read_safetensors
from weightsurgery.formats.torch_file import is_pickle, read_pickle
from weightsurgery.model.model import Model
from weightsurgery.options import PathLike
from weightsurgery.tensors.arrays import StateDict, is_torch, wrap_all

ModelLike = PathLike | StateDict | Model

_QUANTIZED_NAMES = {
    "GPTQ or AWQ": re.compile(r"\.(qweight|qzeros)$"),
    "bitsandbytes": re.compile(r"\.(absmax|SCB|quant_state\.\w+)$"),
    "compressed-tensors": re.compile(r"\.weight_packed$"),
    "FP8 or MXFP4": re.compile(r"\.weight_scale_inv$|_proj_blocks$"),
}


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
    _refuse_quantized(checkpoint)
    return checkpoint


def _open_named(what: PathLike) -> Model:
    text = os.fspath(what)
    path = Path(os.path.expanduser(text))  # noqa: PTH111  Unlike Path's, it leaves an unknown ~user as it is.
    if path.is_dir():
        whole = Path(os.path.abspath(path))  # noqa: PTH100  Symlinks keep their names.
        cached = re.search(r"/models--([^/]+)/snapshots/\w+$", whole.as_posix())
        return _open_folder(path, text, cached[1].replace("--", "/") if cached else whole.name)
    if path.name.endswith(".index.json") and path.exists():
        return _open_folder(path.parent, text, path.resolve().parent.name, path)
    if path.exists():
        beside = (path.with_name(name) for name in ("config.json", "adapter_config.json"))
        standard = folder.is_model_part(path.name)
        nearby = {file.name: folder.read_small(file) for file in beside if standard and file.is_file()}
        return replace(_open_file(path), label=text, nearby=nearby)
    if isinstance(what, str) and hub.could_be_id(text):
        return _open_folder(hub.download(text), text, text.partition("@")[0])
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = f" Nearest there: {nearest(path.name, siblings)}." if siblings else ""
    raise SurgeryError(f"{text}: no such file or folder.{hint}")


def _open_file(path: Path) -> Model:
    if is_pickle(path):
        tensors, aliases = wrap_all(read_pickle(path), str(path))
        return Model(str(path), path.stem, "file", tensors, aliases=aliases, paths=(path,))
    tensors, metadata = read_safetensors(path)
    # safetensors' save_model lists the tied names that it left out, each with the name that it kept.
    aliases = {name: kept for name, kept in metadata.items() if kept in tensors and "." in name}
    return Model(str(path), path.stem, "file", tensors, metadata=metadata, aliases=aliases, paths=(path,))


def _open_folder(path: Path, label: str, name: str, weights: Path | None = None) -> Model:
    weights = weights or folder.find_weights(path)
    if weights is None:
        raise folder.no_weights(path, label)
    listed = folder.read_index(weights) if weights.name.endswith(".index.json") else {}
    shard_names = sorted(set(listed.values())) or [weights.name]
    refuse_all(
        [
            f"{label} is missing the shard {shard}. Fetch it again."
            for shard in shard_names
            if not (path / shard).exists()
        ]
    )
    parts = {shard: _open_file(path / shard) for shard in shard_names}
    refuse_all(
        [
            f"{weights} puts {tensor} in {shard}, which does not hold it. Fetch or save the model again."
            for tensor, shard in listed.items()
            if tensor not in parts[shard].tensors
        ]
    )
    homes = {key: shard for shard, part in parts.items() for key in part.tensors if listed.get(key, shard) == shard}
    files, extras = folder.side_files(path)
    modules = {module: _open_file(file) for module, file in folder.module_weights(path).items()}
    further = {f"{module}/{key}": tensor for module, part in modules.items() for key, tensor in part.tensors.items()}
    return Model(
        label,
        name,
        "folder",
        {key: parts[shard].tensors[key] for key, shard in homes.items()} | further,
        shards={key: _as_safetensors(shard) for key, shard in homes.items()},
        index=_as_safetensors(weights.name.removesuffix(".index.json")) + ".index.json" if listed else None,
        metadata=parts[shard_names[0]].metadata,
        aliases={alias: kept for part in parts.values() for alias, kept in part.aliases.items()},
        files=files,
        extras={key: file for key, file in extras.items() if key not in parts},
        paths=(
            path,
            weights,
            *(path / file for file in (*parts, *files, *extras)),
            *(part.paths[0] for part in modules.values()),
        ),
    )


def _as_safetensors(file: str) -> str:
    return re.sub(r"^pytorch_", "", Path(file).with_suffix(".safetensors").name)


def _refuse_quantized(checkpoint: Model) -> None:
    settings = checkpoint.config.get("quantization_config") or checkpoint.config.get("quantization")
    if isinstance(settings, dict):
        scheme = str(settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "see its config"))
        raise quantized(checkpoint.label, scheme.upper() if scheme in ("gptq", "awq", "fp8") else scheme)
    for scheme, pattern in _QUANTIZED_NAMES.items():
        if any(map(pattern.search, checkpoint.tensors)):
            raise quantized(checkpoint.label, scheme)
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(".weight") and len(tensor.shape) > 1 and tensor.dtype in ("I8", "U8", "U32"):
            raise quantized(tensor.label, "integer weights")
