"""Side files merge three ways, as git would: the fine-tune's changes go onto the target, which wins conflicts."""

from dataclasses import dataclass, field

from weightsurgery import documents
from weightsurgery.documents import Document, edited
from weightsurgery.errors import SurgeryError, some
from weightsurgery.model import config_merge, configs
from weightsurgery.model.configs import CONFIG, Files, config_of
from weightsurgery.model.loaded_files import MODULES, declared_parts, loaded_files, read_modules
from weightsurgery.model.spellings import spelt_like, with_generation_following
from weightsurgery.model.tokenizer_files import VOCABULARY_FILES, named, tokenizer_of
from weightsurgery.model.tokenizers import merge_tokenizers, renumbered


@dataclass(frozen=True)
class SideChange:
    """The side files that a fine-tune changed, before and after. If any tokenizer file changed, all are here."""

    before: Files = field(default_factory=dict)
    after: Files = field(default_factory=dict)

    def configs(self, source: Document) -> tuple[Document, Document]:
        """config.json before and after, whether or not it changed. `source` is the source's."""
        before = config_of(self.before, "the source") or source
        return before, config_of(self.after, "the fine-tune") if CONFIG in self.after else before

    def with_configs(self, before: Document, after: Document) -> "SideChange":
        """The same change, but for that of config.json."""
        files = ((self.before, before), (self.after, after))
        return SideChange(*(_with_document(own, CONFIG, config) if config else own for own, config in files))

    def without_tokens(self) -> "SideChange":
        """The same change, but for the tokenizer and the token ids in configs."""
        gone = tokenizer_of({**self.before, **self.after})
        before, after = (
            {name: files[name] for name in files if name not in gone} for files in (self.before, self.after)
        )
        for name in after.keys() & {CONFIG, "generation_config.json"}:
            was, now = (configs.document_in(files, name) for files in (before, after))
            after = _with_document(after, name, _with_token_ids(now, was))
        return SideChange(before, after)


def _with_document(files: Files, name: str, document: Document) -> dict[str, bytes]:
    return {**files, name: edited(files[name], document) if name in files else documents.readable(document)}


def _with_token_ids(config: Document, donor: Document) -> Document:
    config = configs.take(config, donor, tuple(key for key in config if key.endswith("_token_id")))
    inner = configs.text_config(config)
    return config | {configs.TEXT: _with_token_ids(inner, configs.text_config(donor))} if inner else config


def changes(source: Files, tuned: Files) -> SideChange:
    """What differs. A file that the fine-tune did not save counts as unchanged."""
    tuned = spelt_like(tuned, source)
    tokenizer, old_tokenizer = tokenizer_of(tuned), tokenizer_of(source)
    if not any(named(name, VOCABULARY_FILES) for name in tokenizer):
        tokenizer = old_tokenizer | tokenizer
    after = {name: data for name, data in tuned.items() if name not in tokenizer and source.get(name) != data}
    after.pop("adapter_config.json", None)
    before = {name: source[name] for name in after if name in source}
    if tokenizer == old_tokenizer:
        return SideChange(before, after)
    return SideChange(before | old_tokenizer, after | tokenizer)


def merge(change: SideChange, source: Files, target: Files, label: str) -> tuple[dict[str, bytes], list[str]]:
    """The target's files with the change made, and a note for each conflict."""
    change = SideChange(spelt_like(change.before, target), spelt_like(change.after, target))
    before, after, own_tokenizer = tokenizer_of(change.before), tokenizer_of(change.after), tokenizer_of(target)
    # Further templates in files would override one that lies in tokenizer_config.json.
    has_templates = any(name.startswith("additional_chat_templates/") for name in (*change.after, *target))
    final, conflicts = merge_tokenizers(before, after, own_tokenizer, label, in_own_file=has_templates)
    merged = {name: data for name, data in target.items() if name not in own_tokenizer} | {**final}
    before = before or tokenizer_of(source)

    def settings(name: str, data: bytes | None, tokenizer: Files) -> Document:
        return renumbered(documents.parse(data, name), tokenizer, final) if data else {}

    for name in sorted(change.after.keys() - after.keys()):
        base, tuned, own = change.before.get(name), change.after[name], target.get(name)
        if name.endswith(".json") and name != MODULES:
            now = settings(name, tuned, after or before)
            if own is None:
                merged[name] = edited(tuned, now)
                continue
            three_way = config_merge.merge_configs if name == CONFIG else config_merge.merge
            document, keys = three_way(settings(name, base, before), now, settings(name, own, own_tokenizer))
            merged[name] = edited(tuned if own == base else own, document)
            keys = [key for key in keys if not key.endswith("vocab_size")]  # It is set from the output's embedding.
            conflicts += [f"{some(keys, 8)} in {name}"] if keys else []
        elif own in (None, base):
            merged[name] = tuned
        elif name == MODULES and read_modules(own) != read_modules(tuned):
            raise SurgeryError(
                f"The fine-tune and {label} each changed the list of modules in {MODULES}, so neither list would run "
                "both. Give them the same list, or name the fine-tune's weights file to move the transformer alone."
            )
        elif own != tuned:
            conflicts.append(name)
    notes = [f"The fine-tune and the target both changed {each}; the target's stays." for each in conflicts]
    if strays := _strays(merged, target):
        notes.append(left_out(f"{some(strays, 8)} of the fine-tune"))
    kept = {name: data for name, data in merged.items() if name not in strays}
    return dict(with_generation_following(kept, source, target)), notes


def left_out(files: str) -> str:
    return f"Left out, as not known to be part of the model: {files}."


def _strays(files: Files, target: Files) -> list[str]:
    """A residual or adapter that another program or release wrote may hold any file."""
    if files.keys() <= target.keys():
        return []
    parts = declared_parts(files, files.__getitem__) | {name.partition("/")[0] for name in files if "/" in name}
    return sorted(files.keys() - target.keys() - loaded_files(files, files.__getitem__, parts))


def without_paths(name: str, data: bytes) -> bytes:
    """A side file without the local paths and the access token that `save_pretrained` may leave in it."""
    if not name.endswith("config.json"):
        return data
    return edited(data, configs.rewritten(documents.parse(data, name), _public))


def _public(key: str, value: object) -> object:
    if key in ("token", "use_auth_token", "hub_token") and isinstance(value, str) and value.startswith("hf_"):
        return None
    return "" if key in configs.PATH_KEYS and value else value
