"""Sorts the files of a model folder, or of a repository, by what a loader does with them."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from weightsurgery import documents
from weightsurgery.errors import SurgeryError, some
from weightsurgery.formats.folder import read_small
from weightsurgery.model.configs import CONFIG
from weightsurgery.model.loaded_files import PIPELINE, SETFIT_HEAD, WEIGHT_SUFFIXES, Read, declared_parts, loaded_files

# The names that loaders look for, in the order in which they do.
_STEMS = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
_STANDARD = tuple(name for stem in _STEMS for name in (stem, f"{stem}.index.json"))
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_READABLE = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")
_COPY_OR_TRAINING_STATE = re.compile(
    r"((diffusion_)?pytorch_|adapter_|openvino_|open_clip_pytorch_|open_clip_)?model[._-]|consolidated|ggml|openvino"
    r"|optimizer|scheduler|scaler|rng_state|random_states|sampler|training_args|.*_states\.pt$|.*-\d+-of-\d+\."
)
_COPY_FOLDER = re.compile(r"checkpoint|global_step|onnx|openvino|coreml|original|wandb$|runs$")
_SIGNS_OF_A_PART = (CONFIG, "tokenizer_config.json", "preprocessor_config.json")
_SIGNS_OF_A_SNAPSHOT = ("adapter_config.json", "trainer_state.json")
_LICENCE = re.compile(r"((MODEL|CODE)_)?(?i:licen[cs]e|copying|notice|use_policy)([_.-][A-Z][\w.-]*)?(\.(md|txt|rst))?")
# The names under which libraries load further weights.
_KNOWN_FURTHER = re.compile(
    r"(\w+_)?(head|linear|projector|pooler|classifier|tokenizer)(\.|$)|non_lora_|trainable_params\.|adapter\.\w+\."
)
_FIXED_FOLDERS = ("additional_chat_templates", "custom_generate", "language_model", "speaker_embeddings", "assets")


@dataclass(frozen=True)
class Contents:
    """The mappings go from names inside the folder to paths."""

    weights: Path | None
    """The file or index that stands for the folder. For an adapter alone, the adapter's."""
    adapter: Path | None
    """An adapter that lies beside whole weights."""
    settings: Mapping[str, Path]
    """Configs, tokenizer, templates and code."""
    licences: Mapping[str, Path]
    """These, and whatever else an output takes from its target unread."""
    further: Mapping[str, Path]
    """Files and indexes that may hold further weights. Only their tensors' names can tell for certain."""
    doubtful: frozenset[str]
    """Those of `further` that no config, code or customary name vouches for."""
    left: tuple[str, ...]
    """What no loader reads. A folder's name ends in a slash. Shards are among these: their index names them."""


def contents(folder: Path, weights: str | None = None) -> Contents:
    return sort_files(set(_listing(folder)), lambda name: read_small(folder / name), folder, weights)


def _listing(folder: Path) -> Iterator[str]:
    """Only those subfolders are entered that may belong to the model: another may hold a million images."""
    top = {path.name: path for path in folder.iterdir()}
    declared = {part.partition("/")[0] for part in declared_parts(top, lambda name: read_small(folder / name))}
    entered_whole, signs = {*declared, *_FIXED_FOLDERS}, (*_SIGNS_OF_A_PART, "__init__.py")
    for name, path in top.items():
        if not os.path.isdir(path):  # noqa: PTH112  Unlike Path's, these are false for what cannot be entered.
            yield name
            continue
        yield f"{name}/"
        if name in entered_whole or any(os.path.exists(path / sign) for sign in signs):  # noqa: PTH110
            inner = path.rglob("*") if name in entered_whole else path.iterdir()
            yield from (file.relative_to(folder).as_posix() for file in inner if not file.is_dir())


def sort_files(names: Collection[str], read: Read, folder: Path = Path(), weights: str | None = None) -> Contents:
    """`names` are relative, and the paths of the result lie in `folder`. `weights` overrides the choice of weights."""
    visible = {name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.split("/"))}
    top = sorted(name for name in visible if "/" not in name)
    adapter = next((name for name in _ADAPTERS if name in top), None)
    is_pipeline = PIPELINE in top and not any(name in top for name in _STANDARD)
    whole = weights or _named_in_config(top, read) or next((name for name in _STANDARD if name in top), None)
    if adapter and not weights and "adapter_config.json" in top and CONFIG not in top:
        whole = None  # Without a config, loaders take the adapter alone. Trainers leave stray weights beside it.
    main = whole or adapter or (None if is_pipeline else _only_checkpoint(top, folder))
    adapter = adapter if whole and "adapter_config.json" in top else None

    declared = declared_parts(visible, read)
    parts = declared | (_undeclared_parts(visible, read) if main else set())
    loaded = loaded_files(visible, read, parts)
    settings = {name for name in loaded if name == SETFIT_HEAD or not name.endswith(WEIGHT_SUFFIXES)}
    if main and main.startswith("consolidated"):  # Mistral's own format.
        settings |= {"params.json"} & visible
    further = {name for part in parts if (name := _weights_of_part(part, visible))}
    if not is_pipeline:
        further |= {name for name in top if _may_be_further_weights(name)} - {main}
    carried = {name for name in top if _LICENCE.fullmatch(name)} | (loaded - settings - further - {main})
    carried = {name for name in carried if not _COPY_OR_TRAINING_STATE.match(posixpath.basename(name))}
    if "alphabet.json" in settings:  # A speech model's n-gram decoder.
        carried |= {name for name in visible if re.fullmatch(r"language_model/.+", name)}
    if "speaker_embeddings_path.json" in settings:  # Bark's voices.
        carried |= {name for name in visible if re.fullmatch(r"speaker_embeddings/.+\.npy", name)}
    vouched = (name for name in further if name in loaded or posixpath.dirname(name) in declared)
    doubtful = frozenset(name for name in further.difference(vouched) if not _KNOWN_FURTHER.match(name.split("/")[0]))

    taken = {*settings, *further, *carried, *filter(None, (main, adapter))}
    entered = {name.partition("/")[0] for name in taken}
    rest = (name for name in visible - taken if not (name.endswith("/") and name[:-1] in entered))
    left = {name if name.partition("/")[0] in entered else "".join(name.partition("/")[:2]) for name in rest}

    def paths(group: set[str]) -> dict[str, Path]:
        return {name: folder / name for name in sorted(group)}

    first, second = (folder / name if name else None for name in (main, adapter))
    return Contents(first, second, paths(settings), paths(carried), paths(further), doubtful, tuple(sorted(left)))


def _config(name: str, names: Collection[str], read: Read) -> documents.Document:
    return documents.parse(read(name), name) if name in names else {}


def _named_in_config(top: Collection[str], read: Read) -> str | None:
    if CONFIG not in top or b"transformers_weights" not in read(CONFIG):
        return None
    name = _config(CONFIG, top, read).get("transformers_weights")
    return name if name in top else None


def _only_checkpoint(top: Collection[str], folder: Path) -> str | None:
    """In a folder without a standard name."""
    for patterns in (["*.safetensors.index.json"], ["*.safetensors"], ["*.pt", "*.pth", "*.ckpt"]):
        found = [name for name in top if any(fnmatch(name, pattern) for pattern in patterns)]
        if any(map(_SHARD.search, found)):
            raise SurgeryError(f"{folder} has shards but no index. Fetch model.safetensors.index.json as well.")
        if len(found) > 1:
            raise SurgeryError(f"{folder} holds several checkpoints ({some(found)}). Name one.")
        if found:
            return found[0]
    return None


def _undeclared_parts(names: Collection[str], read: Read) -> set[str]:
    """Subfolders with a model of another kind, a tokenizer or a processor. Snapshots and exports are none."""
    parts = set()
    for folder in {name.partition("/")[0] for name in names if name.partition("/")[2] in _SIGNS_OF_A_PART}:
        if _COPY_FOLDER.match(folder) or any(f"{folder}/{sign}" in names for sign in _SIGNS_OF_A_SNAPSHOT):
            continue
        if _weights_of_part(folder, names):
            outer, inner = (_config(name, names, read).get("model_type") for name in (CONFIG, f"{folder}/{CONFIG}"))
            is_part = (inner is None or inner != outer) and CONFIG in names  # Beside an adapter it is a merged copy.
        else:
            is_part = f"{folder}/{CONFIG}" not in names
        parts |= {folder} if is_part else set()
    return parts


def _weights_of_part(folder: str, names: Collection[str]) -> str | None:
    variants = (stem.replace(".", f".{variant}.") for variant in ("fp16", "bf16") for stem in _STEMS)
    return next((f"{folder}/{name}" for name in (*_STANDARD, *variants) if f"{folder}/{name}" in names), None)


def _may_be_further_weights(name: str) -> bool:
    return name.endswith(_READABLE) and not _COPY_OR_TRAINING_STATE.match(name)
