"""Side files merge three ways, as git would: the fine-tune's changes go onto the target, which wins conflicts."""

from dataclasses import dataclass, field

from weightsurgery.checkpoint import configs, documents
from weightsurgery.checkpoint.documents import Document, edited
from weightsurgery.checkpoint.folder import TOKENIZER_FILES, VOCABULARY_FILES, named
from weightsurgery.checkpoint.model import Files
from weightsurgery.checkpoint.tokenizer_merge import merge_tokenizers, renumbered
from weightsurgery.errors import some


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


def merge(change: SideChange, source: Files, target: Files, label: str) -> tuple[dict[str, bytes], list[str]]:
    """The target's files with the change made, and a note for each conflict."""
    before, after, own_tokenizer = tokenizer_of(change.before), tokenizer_of(change.after), tokenizer_of(target)
    final, conflicts = merge_tokenizers(before, after, own_tokenizer, label)
    merged = {name: data for name, data in target.items() if name not in own_tokenizer} | {**final}
    before = before or tokenizer_of(source)

    def settings(name: str, data: bytes | None, tokenizer: Files) -> Document:
        return renumbered(documents.parse(data, name), tokenizer, final) if data else {}

    for name in sorted(change.after.keys() - after.keys()):
        base, tuned, own = change.before.get(name), change.after[name], target.get(name)
        if name.endswith(".json") and name != "modules.json":
            now = settings(name, tuned, after or before)
            if own is None:
                merged[name] = edited(tuned, now)
                continue
            document, keys = configs.merge(settings(name, base, before), now, settings(name, own, own_tokenizer))
            merged[name] = edited(tuned if own == base else own, document)
            keys = [key for key in keys if not key.endswith("vocab_size")]  # It is set from the output's embedding.
            conflicts += [f"{some(keys, 8)} in {name}"] if keys else []
        elif own in (None, base):
            merged[name] = tuned
        elif own != tuned:
            conflicts.append(name)
    return merged, [f"The fine-tune and the target both changed {each}; the target's stays." for each in conflicts]


def without_paths(name: str, data: bytes) -> bytes:
    """A side file without the local paths that `save_pretrained` leaves in it."""
    if not name.endswith("config.json"):
        return data
    document = documents.parse(data, name)
    return edited(
        data, configs.rewritten(document, lambda key, value: "" if key in configs.PATH_KEYS and value else value)
    )
