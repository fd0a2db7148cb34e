"""What the files of a model folder are: its weights, its side files, or neither."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from weightsurgery import documents
from weightsurgery.errors import SurgeryError, quantized, refuse_all, some
from weightsurgery.formats.safetensors.reader import HEADER_LIMIT
from weightsurgery.model.model import component_of
from weightsurgery.model.tokenizer_files import TOKENIZER_FILES, named

SIDE_FILE_LIMIT = 256 << 20
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot"),
    *(".tflite", ".mlmodel", ".npz", ".pkl", ".pb", ".engine", ".nemo", ".keras", ".distcp", ".tar", ".zip"),
)
_MODEL_FILES = (
    *TOKENIZER_FILES,
    *("*config.json", "config_*.json", "modules.json", "chat_template.json", "additional_chat_templates/*", "*.py"),
)
# The names that loaders look for, in the order that they are trusted.
_STANDARD = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
)
_LOADED_WEIGHTS = re.compile(
    r"((diffusion_)?pytorch_|adapter_|tf_|flax_)?model(\.[bf]\w?\d\d)?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)"
    r"(\.index(\.\w+)?\.json)?"
)
_LOADED_SETTINGS = re.compile(
    r"((generation|adapter|(video_)?(pre)?processor|tokenizer)_)?config\.json|chat_template\.(jinja|json)"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|modules|tekken)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)


def is_model_part(name: str) -> bool:
    """Whether a loader would pick up a file of this name, so that a stale one would change the model."""
    return bool(_LOADED_WEIGHTS.fullmatch(name) or _LOADED_SETTINGS.fullmatch(name))


def is_weights(name: str) -> bool:
    return bool(_LOADED_WEIGHTS.fullmatch(name)) or name.endswith(".safetensors")


def find_weights(folder: Path) -> Path | None:
    """The index or the single weights file that stands for a folder."""
    for name in _STANDARD:
        for path in (folder / f"{name}.index.json", folder / name):
            if path.exists() or path.is_symlink():
                return path
    for patterns in (["*.safetensors.index.json"], ["*.safetensors"], ["*.pt", "*.pth", "*.ckpt"]):
        found = sorted(path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith("."))
        if any(re.search(r"-\d+-of-(?!0*1\.)\d+\.", path.name) for path in found):
            raise SurgeryError(f"{folder} has shards but no index. Fetch model.safetensors.index.json as well.")
        if len(found) > 1:
            raise SurgeryError(f"{folder} holds several checkpoints ({some(p.name for p in found)}). Name one.")
        if found:
            return found[0]
    return None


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


def side_files(folder: Path) -> tuple[dict[str, bytes], dict[str, Path]]:
    """The contents of the files that define the model, and the paths of the rest that an output inherits."""
    modules = _module_folders(folder)
    files, extras = {}, {}
    for path in sorted(file for file in _inherited(folder, modules) if file.suffix not in WEIGHT_SUFFIXES):
        name = path.relative_to(folder).as_posix()
        if name.partition("/")[0] in modules or named(name, _MODEL_FILES):
            files[name] = read_small(path)
        elif path.stat().st_size <= SIDE_FILE_LIMIT:
            extras[name] = path
    return files, extras


def _inherited(folder: Path, modules: set[str]) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in ("runs", "wandb", "__pycache__"):
            continue
        if path.is_file() and not path.name.removesuffix(".index.json").endswith(WEIGHT_SUFFIXES):
            yield path
        elif path.is_dir() and not path.is_symlink():
            inner = [file for file in path.rglob("*") if file.is_file()]
            # A folder with weights of its own is another copy of the model: an ONNX export, a training snapshot.
            if path.name in modules or not any(file.suffix in WEIGHT_SUFFIXES for file in inner):
                yield from (file for file in inner if "/." not in file.relative_to(folder).as_posix())


def module_weights(folder: Path) -> dict[str, Path]:
    """The weights of a sentence-transformers model's further modules, by their folders."""
    homes = (
        name
        for name in sorted(_module_folders(folder))
        if component_of(f"{name}/") == name and (folder / name).is_dir()
    )
    return {name: weights for name in homes if (weights := find_weights(folder / name))}


def _module_folders(folder: Path) -> set[str]:
    """The folders of a sentence-transformers model's pooling and dense modules."""
    path = folder / "modules.json"
    try:
        return {module["path"] for module in json.loads(read_small(path))} - {""} if path.is_file() else set()
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SurgeryError(f"{path} is not a list of modules with paths. Fetch or save it again.") from None
