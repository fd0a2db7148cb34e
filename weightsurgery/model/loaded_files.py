"""Which side files a loader reads. Only these travel: a training folder also holds scripts, keys and data."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator

from weightsurgery import documents
from weightsurgery.errors import SurgeryError
from weightsurgery.model.custom_code import files_used_by
from weightsurgery.model.tokenizer_files import STANDARD_VOCABULARY_FILES, TOKENIZER_SETTINGS, named

Read = Callable[[str], bytes]

MODULES, PIPELINE, ROUTER = "modules.json", "model_index.json", "router_config.json"
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot"),
    *(".tflite", ".mlmodel", ".npz", ".pkl", ".pb", ".engine", ".nemo", ".keras", ".distcp", ".tar", ".zip"),
)
_CONFIGS = (
    *("config.json", "generation_config.json", "adapter_config.json", "chat_template.json"),
    *("*processor_config.json", "audio_tokenizer_config.json", "scheduler_config.json", "open_clip_config.json"),
    *("sentence_*_config.json", "config_sentence_transformers.json", "config_setfit.json", "gliner_config.json"),
    *(MODULES, PIPELINE, ROUTER, "modular_model_index.json", "speaker_embeddings_path.json"),
)
SETFIT_HEAD = "model_head.pkl"
_SETTINGS = (*_CONFIGS, *STANDARD_VOCABULARY_FILES, *TOKENIZER_SETTINGS, SETFIT_HEAD)
_FIXED_PLACES = ("additional_chat_templates/*.jinja", "custom_generate/generate.py")


def is_setting(name: str) -> bool:
    """Whether a loader looks for a file of this name in a model's folder, or in that of one of its parts."""
    return named(posixpath.basename(name), _SETTINGS) or named(name, _FIXED_PLACES)


def declared_parts(names: Collection[str], read: Read) -> set[str]:
    """The folders of a sentence-transformers model's modules, or of a pipeline's components."""
    parts = {str(module["path"]) for module in read_modules(read(MODULES))} if MODULES in names else set()
    routers = {posixpath.join(part, ROUTER) for part in {"", *parts}} | {
        f"{part}/config.json" for part in parts if part
    }
    for router in (name for name in routers if name in names):
        routes = documents.parse(read(router), router).get("types") or ()
        parts |= {posixpath.join(posixpath.dirname(router), str(route)) for route in routes}
    if PIPELINE in names:
        parts |= {key for key, value in documents.parse(read(PIPELINE), PIPELINE).items() if isinstance(value, list)}
    return parts - {""}


def read_modules(data: bytes) -> list[documents.Document]:
    modules = documents.parse(b'{"modules": %b}' % data.removeprefix(b"\xef\xbb\xbf"), MODULES)["modules"]
    if not isinstance(modules, list) or not all(isinstance(each, dict) and "path" in each for each in modules):
        raise SurgeryError(f"{MODULES} is not a list of modules with paths. Fetch or save it again.")
    return modules


def loaded_files(names: Collection[str], read: Read, parts: Collection[str]) -> set[str]:
    """The settings at the top and in `parts`, the code that they name, and the files that this code names."""
    homes = {"", *parts}
    found = {
        name for name in names if is_setting(name) and (posixpath.dirname(name) in homes or named(name, _FIXED_PLACES))
    }
    pending = sorted(found)
    while pending:
        name = pending.pop()
        reached = {each for each in _named_by(name, read) if each in names and each not in found}
        found |= reached
        pending += reached
    return found


def _named_by(name: str, read: Read) -> Iterator[str]:
    """The files that a loader may go on to from this one."""
    folder, base = posixpath.split(name)
    if name.endswith(".py"):
        yield from (posixpath.join(folder, each) for each in files_used_by(read(name)))
    elif name == MODULES:
        yield from (_file_of(str(module.get("type"))) for module in read_modules(read(MODULES)))
    elif name == PIPELINE:
        for part, value in documents.parse(read(name), name).items():
            if isinstance(value, list) and value:
                yield from (f"{part}/{value[0]}.py", f"{value[0]}.py")
    elif base.endswith("config.json") and re.search(b"auto_map|custom_pipelines", data := read(name)):
        classes = re.findall(r'"((?:[^"]*--)?[\w./-]+\.\w+)"', documents.compact(_code_settings(data, name)))
        yield from (posixpath.join(folder, _file_of(each)) for each in classes)


def _code_settings(data: bytes, name: str) -> documents.Document:
    config = documents.parse(data, name)
    levels = [config, *(value for value in config.values() if isinstance(value, dict))]
    return {"classes": [level.get(key) for level in levels for key in ("auto_map", "custom_pipelines")]}


def _file_of(reference: str) -> str:
    """`modeling_x.py` for `modeling_x.Model`, also after a repository's name and `--`."""
    return reference.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"
