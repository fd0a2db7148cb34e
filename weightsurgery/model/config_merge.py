"""Three-way merge of JSON settings, key by key. A config that was only respelt has not changed."""

from collections.abc import Iterator
from typing import Any

from weightsurgery.documents import Document
from weightsurgery.model.configs import PATH_KEYS, TASK, TEXT, TIE, take, text_config
from weightsurgery.model.families.transformers import loaded_settings

Merged = tuple[Document, list[str]]
"""The target's settings with the fine-tune's changes; and the keys that both changed, where the target's stayed."""

_ABSENT: Any = object()
# RoPE has had two spellings, and saving again changes one into the other.
_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")
# These describe the file, or follow from the output's tensors.
_NEVER_MERGED = (*PATH_KEYS, "transformers_version", "torch_dtype", "dtype", "_commit_hash", "_from_model_config", TIE)
_IDENTITY = ("model_type", "architectures")
# These have had one spelling, and no other setting's default follows from them.
_STABLE = (*_NEVER_MERGED, *_IDENTITY, *TASK, *_ROPE, "vocab_size", "use_cache", "max_position_embeddings")


def merge(base: Document, tuned: Document, target: Document, prefix: str = "") -> Merged:
    merged, conflicts = dict(target), []
    every = dict.fromkeys([*target, *tuned, *base])
    pooling = tuple(key for key in every if key.startswith("pooling_mode"))  # Two modes at once double the width.
    keys = [key for key in every if key not in (*_NEVER_MERGED, *TASK, *_ROPE, *pooling)]
    for group in filter(None, (TASK, _ROPE, pooling, *((key,) for key in keys))):
        was, theirs, ours = (_value(document, group) for document in (base, tuned, target))
        if theirs in (was, ours):
            continue
        if len(group) == 1 and all(isinstance(value, dict) for value in (was, theirs, ours)):
            merged[group[0]], inner = merge(was, theirs, ours, f"{prefix}{group[0]}.")
            conflicts += inner
        elif ours == was:
            merged = take(merged, tuned, group)
        else:
            conflicts.append(prefix + group[0])
    return merged, conflicts


def _value(document: Document, group: tuple[str, ...]) -> Any:
    if len(group) > 1 and group != _ROPE:
        return {key: document[key] for key in group if document.get(key) is not None}
    if group != _ROPE:
        return document.get(group[0], _ABSENT)
    stated = document.get("rope_parameters") or document.get("rope_scaling")
    rope = {"rope_theta": document.get("rope_theta", 10000), **(stated if isinstance(stated, dict) else {})}
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
    return rope


def merge_configs(base: Document, tuned: Document, target: Document) -> Merged:
    """`merge` for config.json, which the three models may spell differently."""
    if base and base.get("model_type") != target.get("model_type"):
        base, tuned = of_kind(base, target), of_kind(tuned, target)
    if base and _may_be_respelt(base, tuned, target) and (merged := _merged_as_loaded(base, tuned, target)):
        return merged
    return merge(_nested_as(base, target), _nested_as(tuned, target), target)


def of_kind(config: Document, like: Document) -> Document:
    """What a config says, as the config of another kind of model: a language model's as a multimodal one's, say."""
    kind = config.get("model_type")
    if kind is None or like.get("model_type") in (None, kind):
        return config
    if text_config(config).get("model_type") == like["model_type"]:
        return take(text_config(config), like, _IDENTITY)
    inner = text_config(like)
    if inner.get("model_type") == kind:
        shared = [key for key in like if _is_token_id(key) and config.get(key) != inner.get(key)]
        return take(like, config, tuple(shared)) | {TEXT: take(config, inner, _IDENTITY)}
    return take(like, config, tuple(key for key in config if key in TASK or _is_token_id(key)))


def _is_token_id(key: str) -> bool:
    return key.endswith("_token_id")


def _nested_as(config: Document, like: Document) -> Document:
    """A multimodal config with its language model's settings where `like` has them: flat, nested or both."""
    inner, wanted = text_config(config), text_config(like)
    if inner:
        own = {key: value for key, value in inner.items() if key not in _IDENTITY and config.get(key) is None}
        if not wanted:
            return {key: value for key, value in config.items() if key != TEXT} | own
        has_rope = any(key in like for key in _ROPE)
        return config | {key: value for key, value in own.items() if key in like or (key in _ROPE and has_rope)}
    if not wanted or not config:
        return config
    moved = [key for key in config if (key in wanted or key in _ROPE) and key not in _IDENTITY]
    flat = {key: value for key, value in config.items() if key in like or key not in moved}
    nested = {key: value for key, value in wanted.items() if key not in _ROPE} | {key: config[key] for key in moved}
    return flat | {TEXT: nested}


def _settings(config: Document, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each setting that a library could respell, or derive another from, with its path."""
    for key, value in config.items():
        if key in _STABLE or _is_token_id(key) or value is None or "." in key:
            continue
        if isinstance(value, dict):
            yield from _settings(value, (*path, key))
        else:
            yield (*path, key), value


def _may_be_respelt(base: Document, tuned: Document, target: Document) -> bool:
    """Whether a key that the fine-tune renamed or added could put a value of the source's over the target's own."""
    dropped = base.keys() - tuned.keys() - {*_NEVER_MERGED, *_ROPE, *TASK}
    if any(target.get(key) != base[key] for key in dropped):
        return True
    was, theirs, ours = (dict(_settings(config)) for config in (base, tuned, target))
    target_has_its_own = any(value not in (was.get(path), theirs.get(path)) for path, value in ours.items())
    return bool(theirs.keys() - was.keys()) and (target_has_its_own or bool(was.keys() - ours.keys()))


def _merged_as_loaded(base: Document, tuned: Document, target: Document) -> Merged | None:
    """In the target's own spelling where that can say it. None if transformers cannot be asked."""
    was, theirs, ours = map(loaded_settings, (base, tuned, target))
    if was is None or theirs is None or ours is None:
        return None
    wanted, conflicts = merge(was, theirs, ours)
    changed = tuple(key for key in {**ours, **wanted} if ours.get(key) != wanted.get(key))
    edited = take(target, wanted, changed)
    return (edited if not changed or loaded_settings(edited) == loaded_settings(wanted) else wanted), conflicts
