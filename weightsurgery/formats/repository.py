"""Which files of a Hub repository make up its model, and which of them a cached copy lacks."""

import posixpath
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from weightsurgery import documents
from weightsurgery.formats.contents import Contents, sort_files
from weightsurgery.formats.folder import read_index, read_small
from weightsurgery.model.configs import CONFIG
from weightsurgery.model.loaded_files import MODULES, PIPELINE, declared_parts

Locate = Callable[[str], Path]
"""From the name of a small file, where it lies on this machine."""

_DEFINING = (CONFIG, "adapter_config.json")


@dataclass(frozen=True)
class ModelFiles:
    settings: frozenset[str]
    licences: frozenset[str]
    weights: frozenset[str]
    """One copy of each model's and adapter's, with the shards that their indexes name."""


def model_files(names: Collection[str], locate: Locate, label: str) -> ModelFiles:
    """Those of `names` that a loader reads. `label` stands for their folder in messages."""
    root = Path(label)
    found = sort_files(names, lambda name: read_small(locate(name)), root)
    weights = {*found.further, *(path.relative_to(root).as_posix() for path in (found.weights, found.adapter) if path)}
    for index in [name for name in weights if name.endswith(".index.json")]:
        weights |= {posixpath.join(posixpath.dirname(index), shard) for shard in read_index(locate(index)).values()}
    return ModelFiles(frozenset(found.settings), frozenset(found.licences), frozenset(weights))


@dataclass(frozen=True)
class Gaps:
    vital: list[str]
    """Weights and configs, without which it is another model."""
    minor: list[str]
    """Settings that a model loads without, such as its tokenizer."""


def gaps_in(folder: Path, listing: Collection[str] | None, label: str) -> Gaps:
    """What a cached folder lacks, by its own indexes and configs, and by the repository's listing if that is known."""
    cached = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    own = model_files(cached, folder.joinpath, label)
    vital, minor = own.weights - cached, set[str]()
    if listing is None:
        vital |= _parts_not_fetched(folder, cached, own)
    else:
        listed = sort_files(listing, partial(_read_if_cached, folder), Path(label))
        vital |= _listed_weights_not_fetched(listed, own)
        minor = listed.settings.keys() - cached
        vital |= {name for name in minor if posixpath.basename(name) in _DEFINING}
    return Gaps(sorted(vital if own.weights else {"the weights"}), sorted(minor - vital))


def _read_if_cached(folder: Path, name: str) -> bytes:
    """A small file, or an empty document for one that was never fetched."""
    if (folder / name).is_file():
        return read_small(folder / name)
    return b"[]" if name == MODULES else b"{}"


def _is_adapter(name: str) -> bool:
    return name.startswith("adapter_model.")


def _listed_weights_not_fetched(listed: Contents, own: ModelFiles) -> set[str]:
    """Any copy will do of the main weights, of an adapter's and of those in a part's folder."""
    homes = {posixpath.dirname(name) for name in own.weights} - {""}
    missing = {name for name in listed.further.keys() - own.weights if posixpath.dirname(name) not in homes}
    if listed.adapter and not any(map(_is_adapter, own.weights)):
        missing.add(listed.adapter.name)
    has_main = any(not _is_adapter(name) for name in own.weights - listed.further.keys() if "/" not in name)
    if listed.weights and listed.weights.name not in own.weights:
        is_covered = any(map(_is_adapter, own.weights)) if _is_adapter(listed.weights.name) else has_main
        missing |= set() if is_covered else {listed.weights.name}
    return missing


def _parts_not_fetched(folder: Path, cached: Collection[str], own: ModelFiles) -> set[str]:
    """The adapter, sentence modules and pipeline components that configs name, but whose files are absent."""
    parts = declared_parts(cached, lambda name: read_small(folder / name))
    if PIPELINE in cached:
        components = documents.parse(read_small(folder / PIPELINE), PIPELINE)
        parts = {part for part in parts if any(isinstance(each, str) for each in components.get(part, [part]))}
    homes = {posixpath.dirname(name) for name in own.weights}

    def is_whole(part: str) -> bool:
        if part.endswith("_Normalize"):  # It has no files.
            return True
        needs_weights = f"{part}/{CONFIG}" in cached and not part.endswith(("Pooling", "Dropout"))
        return part in homes if needs_weights else any(name.startswith(f"{part}/") for name in cached)

    lone_adapter_config = "adapter_config.json" in cached and not any(map(_is_adapter, own.weights))
    adapter = {"adapter_model.safetensors"} if lone_adapter_config else set()
    return adapter | {f"{part}/" for part in parts if not is_whole(part)}
