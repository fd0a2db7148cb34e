"""A merge's recipe: its method, inputs and parameters, each with the meaning that mergekit gives it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError, refuse_all, unknown_keys
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.registry import FineTuneLike
from weightsurgery.ops.merge.method import MergeMethod, all_methods, method_named

Setting = list[tuple[str, list[float]]]
"""Filters, each with its gradient: values spread evenly from the first block to the last."""

# It only chooses how mergekit holds a mask.
_WITHOUT_EFFECT = "int8_mask"
_WORDS = dict.fromkeys(("true", "yes", "on", "1", "1.0"), 1.0) | dict.fromkeys(("false", "no", "off", "0", "0.0"), 0.0)


@dataclass(frozen=True)
class Input:
    model: FineTuneLike
    parameters: Mapping[str, Setting] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    method: MergeMethod
    inputs: Sequence[Input]
    base: ModelLike | None = None
    parameters: Mapping[str, Setting] = field(default_factory=dict)
    dtype: str | None = None
    layer_ranges: Sequence[Any] = ()
    keeps_base_tokens: bool = False

    def value(self, parameter: str, names: Sequence[str], depth: float, owner: Input | None = None) -> float:
        """For a weight that goes by these names.

        An input's own setting comes first, then the recipe's, then the default. The first filter that fits decides.
        """
        for scope in (owner.parameters if owner else {}, self.parameters):
            for text, gradient in scope.get(parameter, ()):
                if text == "*" or any(text in name for name in names):
                    place = depth * (len(gradient) - 1)
                    low, high = gradient[int(place)], gradient[min(int(place) + 1, len(gradient) - 1)]
                    # The form matters: a density's last bit can decide how many entries a tensor keeps.
                    return low if parameter in self.method.switches else (1 - place % 1) * low + place % 1 * high
        return self.method.parameters[parameter]

    def idle_parameters(self) -> list[str]:
        """Those that the method lacks, or does not take for each input."""
        own = {name for each in self.inputs for name in each.parameters}
        unknown = {*own, *self.parameters} - self.method.parameters.keys()
        return sorted((unknown | (own - set(self.method.own_parameters))) - {_WITHOUT_EFFECT})

    def idle_settings(self, names: Iterable[str]) -> list[str]:
        """A note for each filter and parameter that has no effect on a model with these tensors."""
        scopes = (self.parameters, *(each.parameters for each in self.inputs))
        filters = {text for scope in scopes for setting in scope.values() for text, _ in setting} - {"*"}
        unfit = sorted(text for text in filters if not any(text in name for name in names))
        return [f"The filter {text!r} fits no tensor." for text in unfit] + [
            f"{name} has no effect where it is given, with {self.method.name}." for name in self.idle_parameters()
        ]

    def described(self, seed: int) -> Document:
        """For an output's record, once the inputs are final. A wrong number of them is refused."""
        if seed < 0:
            raise SurgeryError(f"--seed must be 0 or more, not {seed}.")
        count, (fewest, most) = len(self.inputs), self.method.inputs
        if not fewest <= count <= (most or count):
            needed = f"exactly {most} models" if fewest == most else f"{fewest} or more fine-tunes"
            raise SurgeryError(f"{self.method.name} needs {needed}, and has {count}.")
        own = [dict(each.parameters) for each in self.inputs]
        return {"method": self.method.name, "parameters": dict(self.parameters), "input_parameters": own, "seed": seed}


def recipe_for(
    method: str | None,
    inputs: Sequence[FineTuneLike],
    weights: Sequence[Any],
    parameters: Mapping[str, Any] | None,
    base: ModelLike | None = None,
) -> Recipe:
    """From a command's options."""
    if weights and len(weights) != len(inputs):
        raise SurgeryError(
            f"There are {len(inputs)} inputs and {len(weights)} weights. Give --weight once for each, in order."
        )
    own = [parameters_of({"weight": weight}, "the options") for weight in weights] or [{}] * len(inputs)
    chosen = method_named(method)
    recipe = Recipe(chosen, list(map(Input, inputs, own)), base, parameters_of(parameters, "the options"))
    if idle := recipe.idle_parameters():
        raise SurgeryError(f"{chosen.name} has no parameter {idle[0]}. It has: {', '.join(chosen.parameters)}.")
    return recipe


def parameters_of(stated: object, where: str) -> dict[str, Setting]:
    if not isinstance(stated, Mapping | None):
        raise SurgeryError(f"{where} must be `name: value` lines.")
    known = dict.fromkeys(name for method in all_methods().values() for name in method.parameters)
    refuse_all(unknown_keys(stated or {}, [*known, _WITHOUT_EFFECT], where))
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
    methods = all_methods().values()
    if name == _WITHOUT_EFFECT or any(name in method.switches for method in methods):
        word = str(value).strip().lower()
        if word not in _WORDS:
            raise SurgeryError(f"{where} must be true or false, not {value!r}.")
        return _WORDS[word]
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise SurgeryError(f"{where} must be a number such as 0.5, not {value!r}.")
    if any(name in method.fractions for method in methods) and not 0 <= number <= 1:
        raise SurgeryError(f"{where} is a share, from 0 to 1, not {value!r}.")
    return number
