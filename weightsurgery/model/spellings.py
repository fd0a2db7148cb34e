"""Settings that versions of transformers keep in different files. Saving again moves them, and changes nothing."""

from weightsurgery import documents
from weightsurgery.documents import Document
from weightsurgery.model import configs
from weightsurgery.model.configs import Files, document_in

_PROCESSOR, _GENERATION = "processor_config.json", "generation_config.json"
_TEMPLATE, _TEMPLATE_AS_JSON = "chat_template.jinja", "chat_template.json"
# A part of a processor lies under its key in processor_config.json, or else in a file of its own.
_OWN_FILES = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def _with(files: Files, name: str, document: Document, like: Files) -> dict[str, bytes]:
    return {**files, name: documents.edited(like[name], document)}


def spelt_like(files: Files, like: Files) -> Files:
    """The same settings, each in the file where `like` has it."""
    theirs = document_in(like, _PROCESSOR)
    for key, name in _OWN_FILES.items():
        nested = document_in(files, _PROCESSOR)
        if isinstance(theirs.get(key), dict):
            if key not in nested and name in files:
                part = configs.take(document_in(files, name), theirs[key], ("processor_class",))
                files = _with(_without(files, name), _PROCESSOR, (nested or theirs) | {key: part}, like)
        elif isinstance(nested.get(key), dict) and name in like:
            part = configs.take(nested.pop(key), document_in(like, name), ("processor_class",))
            files = {**_with(files, name, part, like), _PROCESSOR: documents.readable(nested)}
    if _TEMPLATE in files and _TEMPLATE_AS_JSON in like and _TEMPLATE_AS_JSON not in files:
        files = _with(files, _TEMPLATE_AS_JSON, {"chat_template": files[_TEMPLATE].decode(errors="replace")}, like)
    return files


def _without(files: Files, name: str) -> dict[str, bytes]:
    return {other: data for other, data in files.items() if other != name}


def with_generation_following(merged: Files, source: Files, target: Files) -> Files:
    """A new generation_config.json repeats what the source's config said, and would override the target's own."""
    if _GENERATION not in merged or _GENERATION in target:
        return merged
    stated, was, now = (
        document_in(merged, _GENERATION),
        document_in(source, configs.CONFIG),
        document_in(merged, configs.CONFIG),
    )
    repeated = {key: now[key] for key, value in stated.items() if key in now and was.get(key) == value}
    return _with(merged, _GENERATION, stated | repeated, merged)
