"""The names of a model folder's standard files, and reading its small ones."""

import re
from pathlib import Path

from weightsurgery import documents
from weightsurgery.errors import SurgeryError, quantized, refuse_all, some
from weightsurgery.formats.safetensors.reader import HEADER_LIMIT

SIDE_FILE_LIMIT = 256 << 20
_LOADED_WEIGHTS = re.compile(
    r"((diffusion_)?pytorch_|adapter_|tf_|flax_)?model(\.[bf]\w?\d\d)?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)"
    r"(\.index(\.\w+)?\.json)?"
)


def goes_with_its_folder(name: str) -> bool:
    """Whether a weights file has a name that loaders look for, so that the configs beside it describe it."""
    return bool(_LOADED_WEIGHTS.fullmatch(name))


def no_weights(folder: Path, label: str) -> SurgeryError:
    if any(folder.glob("*.gguf")):
        return quantized(label, "GGUF")
    inner = sorted({path.parent.name for path in folder.glob("*/*.safetensors")})
    remedy = f"Name one of its folders: {some(inner)}." if inner else "Check the path, or fetch the weights."
    return SurgeryError(f"{label} is a folder without weights: it has no safetensors or torch checkpoint. {remedy}")


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard, all of them files directly in the index's folder."""
    shards = documents.parse(read_small(path, HEADER_LIMIT), str(path)).get("weight_map")
    if not shards or not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise SurgeryError(f"{path} has no weight_map from tensor names to shards. Fetch or save it again.")
    names = sorted(set(shards.values()))
    refuse_all(
        [
            f"{path} names the shard {shard!r}, which is outside its folder. Shards must lie beside their index."
            for shard in names
            if Path(shard).name != shard or shard in ("", "..") or "\\" in shard or "\0" in shard
        ]
    )
    return shards


def read_small(path: Path, limit: int = SIDE_FILE_LIMIT) -> bytes:
    if not path.is_file():
        raise SurgeryError(f"{path} is missing or is not a regular file. Fetch it again.")
    if path.stat().st_size > limit:
        raise SurgeryError(f"{path} is larger than {limit // 10**6} MB, the limit for such a file.")
    return path.read_bytes()
