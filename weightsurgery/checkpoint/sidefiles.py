"""Side files merge three ways, as git would: the fine-tune's changes go onto the target, which wins conflicts."""

from dataclasses import dataclass, field
from typing import Any

from weightsurgery.checkpoint import configs, documents
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.folder import TOKENIZER_FILES, VOCABULARY_FILES, named
from weightsurgery.checkpoint.model import Files
from weightsurgery.checkpoint.vocabulary import Vocabulary, read_vocabulary, with_added_tokens
from weightsurgery.errors import SurgeryError, some

_TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True)
class SideChange:
    """The side files that a fine-tune changed, before and after. If any tokenizer file changed, all are here."""

    before: Files = field(default_factory=dict)
    after: Files = field(default_factory=dict)


def tokenizer_of(files: Files) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if "/" not in name and named(name, TOKENIZER_FILES)}


def changes(source: Files, tuned: Files) -> SideChange:
    """What differs. A file that the fine-tune did not save counts as unchanged."""
    tokenizer, old_tokenizer = tokenizer_of(tuned), tokenizer_of(source)
    if not any(named(name, VOCABULARY_FILES) for name in tokenizer):
        tokenizer = old_tokenizer | tokenizer
    after = {name: data for name, data in tuned.items() if name not in tokenizer and source.get(name) != data}
    after.pop("adapter_config.json", None)
    before = {name: source[name] for name in after if name in source}
    return (
        SideChange(before | old_tokenizer, after | tokenizer)
        if tokenizer != old_tokenizer
        else SideChange(before, after)
    )


def merge(change: SideChange, target: Files, label: str) -> tuple[dict[str, bytes], list[str]]:
    """The target's files with the change made, and a note for each conflict."""
    merged, conflicts, ids = _merge_tokenizer(change, target, label)
    for name, tuned in change.after.items():
        base, own = change.before.get(name), target.get(name)
        if tokenizer_of({name: tuned}):
            continue
        if own is None or (own == base and not ids):
            merged[name] = tuned
        elif own != tuned and name.endswith(".json") and name != "modules.json":
            was = _renumbered(documents.parse(base, f"{name} of the source"), ids, "base") if base else {}
            now = _renumbered(documents.parse(tuned, f"{name} of the fine-tune"), ids, "tuned")
            document, keys = configs.merge(was, now, documents.parse(own, f"{name} of {label}"))
            merged[name] = edited(own, document)
            keys = [key for key in keys if not key.endswith("vocab_size")]  # It is set from the output's embedding.
            conflicts += [f"{some(keys, 8)} in {name}"] if keys else []
        elif own not in (tuned, base):
            conflicts.append(name)
    return merged, [
        f"The fine-tune and the target both changed {conflict}; the target's stays." for conflict in conflicts
    ]


def edited(original: bytes, document: Document) -> bytes:
    """A JSON file's new contents, which are its old bytes if nothing changed."""
    return original if documents.parse(original, "A side file") == document else documents.readable(document)


def without_paths(name: str, data: bytes) -> bytes:
    """A side file without the local paths that `save_pretrained` leaves in it."""
    if not name.endswith("config.json"):
        return data
    document = documents.parse(data, name)
    return edited(
        data, configs.rewritten(document, lambda key, value: "" if key in configs.PATH_KEYS and value else value)
    )


Renumbering = dict[str, dict[int, int]]


def _merge_tokenizer(change: SideChange, target: Files, label: str) -> tuple[dict[str, bytes], list[str], Renumbering]:
    """The merged files, the conflicts, and the new ids of the source's ("base") and the fine-tune's tokens."""
    base, tuned, own = tokenizer_of(change.before), tokenizer_of(change.after), tokenizer_of(target)
    others = {name: data for name, data in target.items() if name not in own}
    if not tuned or own == tuned:
        return dict(target), [], {}
    if not own or own == base:
        return others | tuned, [], {}
    was, theirs, ours = (
        read_vocabulary(*side) for side in ((base, "the source"), (tuned, "the fine-tune"), (own, label))
    )
    settings = [_settings(files) for files in (base, tuned, own)]
    merged_settings, keys = configs.merge(settings[0], settings[1], settings[2])
    conflicts = [f"the tokenizer's {some(keys, 8)}"] if keys else []
    ids: Renumbering = {}
    if was and theirs and ours and was.tokens != theirs.tokens:
        if was.tokens == ours.tokens:
            return others | _with_settings(tuned, settings[1], merged_settings), conflicts, {}
        own, ids = _with_new_tokens(own, was, theirs, ours, label)
        conflicts.append("the vocabulary (the fine-tune's new tokens follow the target's)")
    return others | _with_settings(own, settings[2], merged_settings), conflicts or ["the tokenizer's files"], ids


def _with_new_tokens(
    files: Files, was: Vocabulary, theirs: Vocabulary, ours: Vocabulary, label: str
) -> tuple[dict[str, bytes], Renumbering]:
    new = [token for _, token in sorted(theirs.tokens.items()) if token not in was.ids and token not in ours.ids]
    if learnt := [token for token in new if token not in theirs.added]:
        raise SurgeryError(
            f"The fine-tune and {label} each changed the source's vocabulary, and {some(map(repr, learnt))} cannot be "
            "added to the target's tokenizer. Use a target with the source's tokenizer."
        )
    final = ours.ids | {token: ours.size + offset for offset, token in enumerate(new)}
    ids = {
        side: {index: final[token] for index, token in vocabulary.tokens.items() if final.get(token, index) != index}
        for side, vocabulary in (("base", was), ("tuned", theirs))
    }
    return with_added_tokens(files, ours, {token: theirs.added[token] for token in new}) if new else dict(files), ids


def _renumbered(document: Document, ids: Renumbering, side: str) -> Document:
    def renumber(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [renumber(key, item) for item in value]
        return ids[side].get(value, value) if key.endswith(("_token_id", "_tokens")) and type(value) is int else value

    return (
        configs.rewritten(document, lambda key, value: renumber(key, value) if "max" not in key else value)
        if ids
        else document
    )


def _settings(files: Files) -> Document:
    """A tokenizer's behaviour, whichever of its files and spellings a version of transformers put it in."""
    stated: Document = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        stated |= documents.parse(files[name], name) if name in files else {}
    if _TEMPLATE in files:
        stated["chat_template"] = files[_TEMPLATE].decode(errors="replace")
    return {
        key: value.get("content") if isinstance(value, dict) and key.endswith("_token") else value
        for key, value in stated.items()
        if value is not None
        and (key.endswith("_token") or key in ("chat_template", "padding_side", "model_max_length"))
    }


def _with_settings(files: Files, old: Document, new: Document) -> dict[str, bytes]:
    result = dict(files)
    keys = tuple(key for key in {**old, **new} if old.get(key) != new.get(key))
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        own_keys = keys if name == "tokenizer_config.json" else tuple(key for key in keys if key.endswith("_token"))
        if own_keys and (name in files or name == "tokenizer_config.json"):
            data = files.get(name, b"{}")
            result[name] = edited(data, configs.take(documents.parse(data, name), new, own_keys))
    if "chat_template" in keys:
        result.pop(_TEMPLATE, None)  # It would override the template that is now in tokenizer_config.json.
    return result
