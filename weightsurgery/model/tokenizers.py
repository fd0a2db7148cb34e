"""Tokenizer files move as a set. Where both sides changed theirs, settings and added tokens still travel."""

from typing import Any

from weightsurgery import documents
from weightsurgery.documents import Document, edited
from weightsurgery.errors import SurgeryError, some
from weightsurgery.model import config_merge, configs
from weightsurgery.model.configs import Files
from weightsurgery.model.tokenizer_files import VOCABULARY_FILES, named
from weightsurgery.model.vocabulary import Vocabulary, read_vocabulary, same_listing, with_added_tokens

_TEMPLATE = "chat_template.jinja"


def merge_tokenizers(
    base: Files, tuned: Files, own: Files, label: str, *, in_own_file: bool
) -> tuple[Files, list[str]]:
    """The output's tokenizer files, and what both sides changed. `in_own_file` is for a new chat template."""
    if not tuned or _same(own, tuned):
        return own, []
    if not own or _same(own, base):
        return tuned, []
    was, theirs, ours = (
        read_vocabulary(*side) for side in ((base, "the source"), (tuned, "the fine-tune"), (own, label))
    )
    settings = [_settings(files) for files in (base, tuned, own)]
    merged, keys = config_merge.merge(settings[0], settings[1], settings[2])
    conflicts = [f"the tokenizer's {some(keys, 8)}"] if keys else []
    if was and theirs and ours and was.tokens == theirs.tokens and _same(_vocabulary(base), _vocabulary(own)):
        rest = {name: data for name, data in own.items() if name not in _vocabulary(own)}
        return _with_settings(rest | _vocabulary(tuned), settings[2], merged, in_own_file), conflicts
    if was and theirs and ours and was.tokens != theirs.tokens:
        if was.tokens == ours.tokens:
            return _with_settings(tuned, settings[1], merged, in_own_file), conflicts
        own = _with_new_tokens(own, was, theirs, ours, label)
        conflicts.append("the vocabulary (the fine-tune's new tokens follow the target's)")
    elif not conflicts and not _same(_vocabulary(base), _vocabulary(tuned)):
        conflicts.append("the tokenizer's files")
    return _with_settings(own, settings[2], merged, in_own_file), conflicts


def _vocabulary(files: Files) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if named(name, VOCABULARY_FILES)}


def _same(first: Files, second: Files) -> bool:
    def content(name: str, data: bytes) -> object:
        return documents.parse(data, name, check_depth=False) if name.endswith(".json") else data

    differing = (name for name in first if first[name] != second[name])
    return first.keys() == second.keys() and all(content(n, first[n]) == content(n, second[n]) for n in differing)


def _with_new_tokens(files: Files, was: Vocabulary, theirs: Vocabulary, ours: Vocabulary, label: str) -> Files:
    new = [token for _, token in sorted(theirs.tokens.items()) if token not in was.ids and token not in ours.ids]
    if learnt := [token for token in new if token not in theirs.added]:
        raise SurgeryError(
            f"The fine-tune and {label} each changed the source's vocabulary, and {some(map(repr, learnt))} cannot be "
            "added to the target's tokenizer. Use a target with the source's tokenizer."
        )
    return with_added_tokens(files, ours, {token: theirs.added[token] for token in new}) if new else files


def renumbered(document: Document, own: Files, final: Files) -> Document:
    """A config whose token ids were for the tokenizer `own`, with those of the same tokens in `final`."""
    if same_listing(own, final):
        return document
    old, new = read_vocabulary(own, "an input"), read_vocabulary(final, "the output")

    def renumber(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [renumber(key, item) for item in value]
        is_id = type(value) is int and key.endswith(("_token_id", "suppress_tokens"))
        return new.ids.get(old.tokens.get(value, ""), value) if is_id and old and new else value

    return configs.rewritten(document, renumber)


def _settings(files: Files) -> Document:
    """A tokenizer's behaviour, whichever of its files and spellings a version of transformers put it in."""
    stated: Document = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        stated |= configs.document_in(files, name)
    if _TEMPLATE in files:
        stated["chat_template"] = files[_TEMPLATE].decode(errors="replace")
    return {
        key: value.get("content") if isinstance(value, dict) and key.endswith("_token") else value
        for key, value in stated.items()
        if value is not None
        and (key.endswith("_token") or key in ("chat_template", "padding_side", "model_max_length"))
    }


def _with_settings(files: Files, old: Document, new: Document, in_own_file: bool) -> dict[str, bytes]:
    result = dict(files)
    keys = tuple(key for key in {**old, **new} if old.get(key) != new.get(key))
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        own_keys = keys if name == "tokenizer_config.json" else tuple(key for key in keys if key.endswith("_token"))
        if own_keys and (name in files or name == "tokenizer_config.json"):
            data = files.get(name, b"{}")
            result[name] = edited(data, configs.take(documents.parse(data, name), new, own_keys))
    if "chat_template" in keys:
        result.pop(_TEMPLATE, None)  # It would override the template that is now in tokenizer_config.json.
        if in_own_file and isinstance(new.get("chat_template"), str):
            result[_TEMPLATE] = new["chat_template"].encode()
    return result
