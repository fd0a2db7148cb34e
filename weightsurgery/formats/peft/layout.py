"""The names, shapes and config of an adapter that holds certain tensors of a model."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from weightsurgery.delta.low_rank import AdapterLayer
from weightsurgery.documents import Document
from weightsurgery.tensors.tensor import Shape, Tensor

# The first PEFT that reads experts' factors the way round that they are written here.
_EXPERTS_NEED = "0.19.0"


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def endings_of(modules: Collection[str]) -> set[str]:
    """What is left of each name without its first module, its first two, and so on."""
    return {module.split(".", cut)[-1] for module in modules for cut in range(1, module.count(".") + 1)}


@dataclass(frozen=True)
class Experts:
    """A parameter with a matrix for each expert."""

    wrapper: str
    """The name of the PEFT wrapper that holds its factors."""
    transposed: bool
    """Whether PEFT takes its matrices to be (inputs, outputs)."""


@dataclass(frozen=True)
class AdapterLayout:
    """All by the names that tensors have in memory."""

    views: Mapping[str, Tensor]
    """Every tensor of the result, as a view over a plan's weights."""
    modules: Collection[str]
    """Every module of the model."""
    layers: Mapping[str, AdapterLayer]
    experts: Mapping[str, Experts]
    whole: list[str]
    saved_modules: list[str]
    """Those of which PEFT is to keep a copy. It loads any other whole tensor straight into the base model."""

    def factor_keys(self, name: str) -> tuple[str, str]:
        """Of A and B."""
        module = self.experts[name].wrapper if name in self.experts else self.layers[name].module
        if name in self.layers and self.layers[name].layout == "embedding":
            return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
        return f"{module}.lora_A.weight", f"{module}.lora_B.weight"

    def is_transposed(self, name: str) -> bool:
        """Whether B · A is the transpose of the update."""
        return self.experts[name].transposed if name in self.experts else self.layers[name].layout != "linear"

    def factor_shapes(self, name: str, rank: int) -> tuple[Shape, Shape]:
        """Of A and B. A convolution's A has its kernel, and experts' factors have them all side by side."""
        shape = self.views[name].shape
        if name in self.experts:
            rank, shape = rank * shape[0], shape[1:]
        outputs, *inputs = shape[::-1] if self.is_transposed(name) else shape
        return (rank, *inputs), (outputs, rank, *[1] * (len(inputs) - 1))

    @cached_property
    def whole_keys(self) -> dict[str, str]:
        """Of the tensors to store whole. A saved module needs all of its own, changed or not."""
        wrappers = Counter([*(layer.module for layer in self.layers.values()), *map(module_of, self.experts)])
        whole, saved, keys = set(self.whole), set(self.saved_modules), {}
        for name in self.views:
            if name in whole or module_of(name) in saved:
                parts = name.split(".")  # What lies in a wrapped module lies inside its wrappers.
                depths = (wrappers[".".join(parts[:count])] for count in range(1, len(parts) + 1))
                keys[name] = ".".join(part + ".base_layer" * depth for part, depth in zip(parts, depths, strict=True))
        return keys

    def config(self, ranks: Mapping[str, int]) -> Document:
        """From each adapted tensor's rank. alpha equals the rank everywhere, so that the factors are the update."""
        ranks = {self.layers[name].module if name in self.layers else name: rank for name, rank in ranks.items()}
        usual = max(sorted(set(ranks.values())), key=Counter(ranks.values()).__getitem__)
        patterns = {"^" + re.escape(name): rank for name, rank in sorted(ranks.items()) if rank != usual}
        of_experts = {"target_parameters": sorted(self.experts), "peft_version": _EXPERTS_NEED}
        return {
            "peft_type": "LORA",
            "inference_mode": True,
            "target_modules": self._target_modules(),
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": patterns,
            "alpha_pattern": dict(patterns),
            "fan_in_fan_out": any(layer.layout == "transposed" for layer in self.layers.values()),
            "modules_to_save": list(self.saved_modules) or None,
        } | (of_experts if self.experts else {})

    def _target_modules(self) -> list[str] | str:
        """PEFT takes a listed name as an ending, so `fc` would also adapt `head.fc`. A pattern fits whole names."""
        listed = sorted(layer.module for layer in self.layers.values())
        is_ambiguous = endings_of(set(self.modules) - set(listed)).intersection(listed)
        return "|".join(map(re.escape, listed)) if is_ambiguous else listed
