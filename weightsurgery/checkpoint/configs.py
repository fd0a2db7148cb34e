"""Three-way merge of JSON settings, key by key."""

from collections.abc import Callable
from typing import Any

from weightsurgery.checkpoint.documents import Document

_ABSENT: Any = object()
# Keys that only make sense together. RoPE has had two spellings, and saving again changes one into the other.
TASK = ("id2label", "label2id", "num_labels", "problem_type")
_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")
# Keys about the file and not about the fine-tune.
PATH_KEYS = ("_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file")
_OF_THE_FILE = (*PATH_KEYS, "transformers_version", "torch_dtype", "dtype", "_commit_hash", "_from_model_config")


def merge(base: Document, tuned: Document, target: Document, prefix: str = "") -> tuple[Document, list[str]]:
    """The target with what the fine-tune changed and it did not; and the keys where both changed and it stayed."""
    merged, conflicts = dict(target), []
    keys = [key for key in dict.fromkeys([*target, *tuned, *base]) if key not in (*_OF_THE_FILE, *TASK, *_ROPE)]
    for group in (TASK, _ROPE, *((key,) for key in keys)):
        was, theirs, ours = (_value(document, group) for document in (base, tuned, target))
        if theirs in (was, ours):
            continue
        if ours == was:
            merged = take(merged, tuned, group)
        elif len(group) == 1 and all(isinstance(value, dict) for value in (was, theirs, ours)):
            merged[group[0]], inner = merge(was, theirs, ours, f"{prefix}{group[0]}.")
            conflicts += inner
        else:
            conflicts.append(prefix + group[0])
    return merged, conflicts


def take(document: Document, donor: Document, keys: tuple[str, ...]) -> Document:
    """`document` with these keys as `donor` has them, or lacks them."""
    kept = {key: value for key, value in document.items() if key not in keys or key in donor}
    return kept | {key: donor[key] for key in keys if key in donor}


def _value(document: Document, group: tuple[str, ...]) -> Any:
    if group == TASK:
        return {key: document[key] for key in group if document.get(key) is not None}
    if group != _ROPE:
        return document.get(group[0], _ABSENT)
    stated = document.get("rope_parameters") or document.get("rope_scaling")
    rope = {"rope_theta": document.get("rope_theta", 10000), **(stated if isinstance(stated, dict) else {})}
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
    return rope


def rewritten(document: Document, change: Callable[[str, Any], Any]) -> Document:
    """The document with `change(key, value)` in place of each value, at every depth."""
    return {
        key: change(key, rewritten(value, change) if isinstance(value, dict) else value)
        for key, value in document.items()
    }
