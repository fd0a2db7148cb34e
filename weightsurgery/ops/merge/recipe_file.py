"""Reads a recipe in mergekit's YAML."""

import os
from pathlib import Path

from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError, refuse_all, unknown_keys
from weightsurgery.formats.yaml_file import read_yaml
from weightsurgery.ops.merge.method import method_named
from weightsurgery.ops.merge.recipe import Input, Recipe, parameters_of

_KEYS = ("merge_method", "base_model", "models", "slices", "parameters", "dtype", "out_dtype")
_SIDE_KEYS = ("tokenizer_source", "tokenizer", "chat_template")
_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}


def read_recipe(path: Path) -> Recipe:
    stated = {key: value for key, value in read_yaml(path).items() if value is not None}
    if "modules" in stated:
        raise SurgeryError(f"{path} uses `modules`, which is not supported. Use `models`, with filters for the parts.")
    refuse_all(unknown_keys(stated, (*_KEYS, *_SIDE_KEYS), str(path)))
    if "merge_method" not in stated or ("models" in stated) == ("slices" in stated):
        raise SurgeryError(f"{path} needs `merge_method`, and either `models` or `slices`.")
    method = method_named(stated["merge_method"])
    parameters = parameters_of(stated.get("parameters"), f"parameters of {path}")
    listed, base, keys = stated.get("models"), stated.get("base_model"), ["model", "parameters"]
    if "slices" in stated:
        only = _only_slice(stated["slices"], path)
        listed, base, keys = only.get("sources"), only.get("base_model") or base, [*keys, "layer_range"]
        own = parameters_of(only.get("parameters"), f"the slice's parameters in {path}")
        parameters = {name: own.get(name, []) + parameters.get(name, []) for name in {**parameters, **own}}
    if not isinstance(listed, list) or not listed or not all(isinstance(entry, dict) for entry in listed):
        raise SurgeryError(f"{path} must list its models as `- model: PATH` lines.")
    refuse_all([problem for entry in listed for problem in unknown_keys(entry, keys, f"A model of {path}")])
    dtype = str(stated.get("out_dtype") or stated.get("dtype") or "").strip().lower().removeprefix("torch.")
    return Recipe(
        method,
        [_input(entry, path) for entry in listed],
        None if base is None else _reference(base, path),
        parameters,
        _DTYPES.get(dtype, dtype) or None,
        [entry.get("layer_range") for entry in listed] if "slices" in stated else [],
        _keeps_base_tokens(stated, path),
    )


def _only_slice(slices: object, path: Path) -> Document:
    if not isinstance(slices, list) or len(slices) != 1 or not isinstance(slices[0], dict):
        raise SurgeryError(
            f"{path} uses layer slicing (`slices`), which is not supported beyond one slice of all layers."
        )
    refuse_all(unknown_keys(slices[0], ("sources", "parameters", "base_model"), f"The slice of {path}"))
    return slices[0]


def _input(entry: Document, recipe: Path) -> Input:
    model = _reference(entry.get("model"), recipe)
    return Input(model, parameters_of(entry.get("parameters"), f"parameters of {entry['model']}"))


def _reference(stated: object, recipe: Path) -> str:
    """A path is taken from the working folder, as mergekit does, and failing that from the recipe's."""
    if not isinstance(stated, str) or not stated.strip():
        raise SurgeryError(f"{recipe} must name each model by a path or Hub id in text, not {stated!r}.")
    text = stated.strip()
    for place in (os.path.expanduser(text), recipe.parent / text):  # noqa: PTH111
        if Path(place).exists():
            return str(place)
    if "+" in text and "@" not in text and not text.endswith(".safetensors"):
        raise SurgeryError(
            f"{text} does not exist, and `model+lora` is not supported. List the adapter itself as a model."
        )
    return text


def _keeps_base_tokens(stated: Document, path: Path) -> bool:
    tokenizer = stated.get("tokenizer", {})
    if not isinstance(tokenizer, dict) or tokenizer.keys() - {"source"}:
        raise SurgeryError(
            f"{path} sets `tokenizer` options, of which only `source: union` and `source: base` are supported."
        )
    source = tokenizer.get("source", stated.get("tokenizer_source", "union"))
    if source not in ("union", "base"):
        raise SurgeryError(f"{path} has tokenizer_source {source!r}. Only `union` and `base` are supported.")
    if stated.get("chat_template", "auto") != "auto":
        raise SurgeryError(
            f"{path} sets `chat_template`, which is not supported: the models' own template is carried over."
        )
    return bool(source == "base")
