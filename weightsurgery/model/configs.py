"""Reading and editing a model's config.json, in whichever spelling a version of transformers wrote it."""

from collections.abc import Callable, Mapping
from typing import Any

from weightsurgery import documents
from weightsurgery.documents import Document

Files = Mapping[str, bytes]
"""Side files by their names."""

CONFIG = "config.json"
TEXT = "text_config"
TIE = "tie_word_embeddings"
TASK = ("id2label", "label2id", "num_labels", "problem_type", "label_names", "label_descriptions", "num_classes")
"""The keys that describe a head, which only make sense together."""
PATH_KEYS = ("_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file")


def document_in(files: Files, name: str, label: str = "") -> Document:
    """The JSON in a side file; empty if there is no such file. `label` names its model in errors."""
    return documents.parse(files[name], f"{name} of {label}" if label else name) if name in files else {}


def config_of(files: Files, label: str) -> Document:
    return document_in(files, CONFIG, label)


def with_config(files: Files, config: Document) -> dict[str, bytes]:
    """The files with this config in place of the one that they have, if they have one."""
    return {**files, CONFIG: documents.edited(files[CONFIG], config)} if CONFIG in files else dict(files)


def text_config(config: Document) -> Document:
    """The settings of a multimodal model's language model; empty for any other."""
    nested = config.get(TEXT)
    return nested if isinstance(nested, dict) else {}


def text_setting(config: Document, key: str) -> Any:
    """A setting of the language model, which multimodal configs nest."""
    return text_config(config).get(key, config.get(key))


def architecture(config: Document) -> str:
    """The name of the model's class, or ""."""
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def labels_of(config: Document) -> dict[int, str]:
    stated = config.get("id2label")
    if stated is None and isinstance(config.get("label_names"), list):  # As timm writes them.
        return dict(enumerate(map(str, config["label_names"])))
    return {int(row): str(name) for row, name in stated.items() if row.isdecimal()} if isinstance(stated, dict) else {}


def _tie_flags(config: Document) -> list[bool]:
    return [bool(holder[TIE]) for holder in (config, text_config(config)) if holder.get(TIE) is not None]


def has_output_head(config: Document) -> bool:
    """Whether the model's class predicts tokens."""
    return architecture(config).endswith(("LM", "LMHeadModel", "Generation", "ForPreTraining", "MTModel"))


def says_untied(config: Document) -> bool:
    flags = _tie_flags(config)
    return bool(flags) and not any(flags)


def says_tied(config: Document) -> bool:
    """Older configs leave the setting out when it is on."""
    flags = _tie_flags(config)
    return any(flags) if flags else has_output_head(config)


def untied(config: Document) -> Document:
    """The config with `tie_word_embeddings` off, in every sub-model's settings too."""
    off = rewritten(config, lambda key, value: False if key == TIE else value) | {TIE: False}
    return off | {TEXT: text_config(off) | {TIE: False}} if text_config(off) else off


def with_ties_of(config: Document, donor: Document) -> Document:
    """The config with `tie_word_embeddings` as `donor` has it, at every depth."""
    inner = {
        key: value for key, value in config.items() if isinstance(value, dict) and isinstance(donor.get(key), dict)
    }
    nested = {key: with_ties_of(value, donor[key]) for key, value in inner.items()}
    return take(config | nested, donor, (TIE,)) if donor else config


def take(document: Document, donor: Document, keys: tuple[str, ...]) -> Document:
    """`document` with these keys as `donor` has them, or lacks them."""
    kept = {key: value for key, value in document.items() if key not in keys or key in donor}
    return kept | {key: donor[key] for key in keys if key in donor}


def rewritten(document: Document, change: Callable[[str, Any], Any]) -> Document:
    """The document with `change(key, value)` in place of each value, at every depth."""
    return {
        key: change(key, rewritten(value, change) if isinstance(value, dict) else value)
        for key, value in document.items()
    }
