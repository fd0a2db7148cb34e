"""Merge recipes, in mergekit's YAML and with its meaning of each parameter."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.locate import CheckpointLike
from weightsurgery.checkpoint.yamlfile import read_yaml, unknown_keys
from weightsurgery.errors import SurgeryError, nearest, refuse_all
from weightsurgery.residual.load import ResidualLike

_TASK = {"weight": 1.0, "lambda": 1.0, "normalize": False}
_SPARSE = {**_TASK, "density": 1.0, "rescale": False}
# Each method's parameters, with their defaults.
METHODS: dict[str, dict[str, float]] = {
    "linear": {"weight": 1.0, "normalize": True},
    "slerp": {"t": 0.5},
    "task_arithmetic": _TASK,
    "ties": {**_SPARSE, "normalize": True},
    "dare_linear": {**_SPARSE, "rescale": True},
    "dare_ties": {**_SPARSE, "rescale": True},
    "della": {**_SPARSE, "normalize": True, "rescale": True, "epsilon": 0.15},
    "della_linear": {**_SPARSE, "rescale": True, "epsilon": 0.15},
    "breadcrumbs": {**_SPARSE, "gamma": 0.01},
    "breadcrumbs_ties": {**_SPARSE, "gamma": 0.01},
    "model_stock": {"filter_wise": False},
    "tsv": {"weight": 1.0, "lambda": 1.0},
    "iso_c": {"weight": 1.0, "lambda": 1.0},
}
INTERPOLATING = ("linear", "slerp")
PER_INPUT = ("weight", "density", "gamma", "epsilon")
_SWITCHES = ("normalize", "rescale", "filter_wise", "int8_mask")
_PARAMETERS = (*PER_INPUT, *_SWITCHES, "lambda", "t")
_KEYS = ("merge_method", "base_model", "models", "slices", "parameters", "dtype", "out_dtype")
_SIDE_KEYS = ("tokenizer_source", "tokenizer", "chat_template")
_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}

Setting = list[tuple[str, list[float]]]
"""Filters, each with its gradient: values spread evenly from the first block to the last."""


@dataclass(frozen=True)
class Input:
    model: ResidualLike
    parameters: Mapping[str, Setting] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    method: str
    inputs: Sequence[Input]
    base: CheckpointLike | None = None
    parameters: Mapping[str, Setting] = field(default_factory=dict)
    dtype: str | None = None
    layer_ranges: Sequence[Any] = ()
    keeps_base_tokens: bool = False

    def value(self, parameter: str, tensor: str, depth: float, owner: Input | None = None) -> float:
        """An input's own setting comes first, then the recipe's, then the default.

        The first filter that fits decides.
        """
        for scope in (owner.parameters if owner else {}, self.parameters):
            for text, gradient in scope.get(parameter, ()):
                if text == "*" or text in tensor:
                    place = depth * (len(gradient) - 1)
                    low, high = gradient[int(place)], gradient[min(int(place) + 1, len(gradient) - 1)]
                    # The form matters: a density's last bit can decide how many entries a tensor keeps.
                    return low if parameter in _SWITCHES else (1 - place % 1) * low + place % 1 * high
        return METHODS[self.method][parameter]

    def idle_parameters(self) -> list[str]:
        own = {name for each in self.inputs for name in each.parameters}
        idle = {name for name in (*own, *self.parameters) if name not in METHODS[self.method]} | (own - set(PER_INPUT))
        return sorted(idle - {"int8_mask"})


def method_named(name: object) -> str:
    method = str(name).strip().lower().replace("-", "_")
    if method not in METHODS:
        raise SurgeryError(
            f"The merge method {name!r} is not supported. The nearest is {nearest(method, METHODS, 1)}; "
            f"all are: {', '.join(METHODS)}."
        )
    return method


def parameters_of(stated: object, where: str) -> dict[str, Setting]:
    if not isinstance(stated, Mapping | None):
        raise SurgeryError(f"{where} must be `name: value` lines.")
    refuse_all(unknown_keys(stated or {}, _PARAMETERS, where))
    return {name: _setting(name, value, f"{name} in {where}") for name, value in (stated or {}).items()}


def _setting(name: str, stated: Any, where: str) -> Setting:
    entries = list(stated) if isinstance(stated, list | tuple) else [stated]
    if not any(isinstance(entry, Mapping) for entry in entries):
        entries = [{"value": entries}]
    setting = []
    for entry in entries:
        if not isinstance(entry, Mapping):
            raise SurgeryError(f"{where} mixes filters and plain values. Write each as `- value: ...`.")
        refuse_all(unknown_keys(entry, ("filter", "value"), where))
        values = entry.get("value") if isinstance(entry.get("value"), list | tuple) else [entry.get("value")]
        if not isinstance(entry.get("filter"), str | None):
            raise SurgeryError(f"The filter {entry['filter']!r} of {where} must be text. Put it in quotes.")
        setting.append((entry.get("filter") or "*", [_number(name, value, where) for value in values or [None]]))
    return setting


def _number(name: str, value: Any, where: str) -> float:
    if name in _SWITCHES:
        words = {
            "true": 1.0,
            "yes": 1.0,
            "on": 1.0,
            "1": 1.0,
            "1.0": 1.0,
            "false": 0.0,
            "no": 0.0,
            "off": 0.0,
            "0": 0.0,
            "0.0": 0.0,
        }
        if str(value).strip().lower() not in words:
            raise SurgeryError(f"{where} must be true or false, not {value!r}.")
        return words[str(value).strip().lower()]
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise SurgeryError(f"{where} must be a number such as 0.5, not {value!r}.")
    if name in ("density", "gamma", "epsilon") and not 0 <= number <= 1:
        raise SurgeryError(f"{where} is a share, from 0 to 1, not {value!r}.")
    return number


def read_recipe(path: Path) -> Recipe:
    stated = {key: value for key, value in read_yaml(path).items() if value is not None}
    if "modules" in stated:
        raise SurgeryError(f"{path} uses `modules`, which is not supported. Use `models`, with filters for the parts.")
    refuse_all(unknown_keys(stated, (*_KEYS, *_SIDE_KEYS), str(path)))
    if "merge_method" not in stated or ("models" in stated) == ("slices" in stated):
        raise SurgeryError(f"{path} needs `merge_method`, and either `models` or `slices`.")
    method, parameters = (
        method_named(stated["merge_method"]),
        parameters_of(stated.get("parameters"), f"parameters of {path}"),
    )
    listed, base, keys = stated.get("models"), stated.get("base_model"), ["model", "parameters"]
    if "slices" in stated:
        if (
            not isinstance(stated["slices"], list)
            or len(stated["slices"]) != 1
            or not isinstance(stated["slices"][0], dict)
        ):
            raise SurgeryError(
                f"{path} uses layer slicing (`slices`), which is not supported beyond one slice of all layers."
            )
        (only,) = stated["slices"]
        refuse_all(unknown_keys(only, ("sources", "parameters", "base_model"), f"The slice of {path}"))
        listed, base, keys = only.get("sources"), only.get("base_model") or base, [*keys, "layer_range"]
        own = parameters_of(only.get("parameters"), f"the slice's parameters in {path}")
        parameters = {name: own.get(name, []) + parameters.get(name, []) for name in {**parameters, **own}}
    if not isinstance(listed, list) or not listed or not all(isinstance(entry, dict) for entry in listed):
        raise SurgeryError(f"{path} must list its models as `- model: PATH` lines.")
    refuse_all([problem for entry in listed for problem in unknown_keys(entry, keys, f"A model of {path}")])
    inputs = [
        Input(
            _reference(entry.get("model"), path),
            parameters_of(entry.get("parameters"), f"parameters of {entry['model']}"),
        )
        for entry in listed
    ]
    dtype = str(stated.get("out_dtype") or stated.get("dtype") or "").strip().lower().removeprefix("torch.")
    ranges = [entry.get("layer_range") for entry in listed] if "slices" in stated else []
    base = None if base is None else _reference(base, path)
    return Recipe(
        method, inputs, base, parameters, _DTYPES.get(dtype, dtype) or None, ranges, _keeps_base_tokens(stated, path)
    )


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
