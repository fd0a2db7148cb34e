"""What adapter_config.json says about an adapter's layers."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.version import Version

from weightsurgery import documents
from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError
from weightsurgery.model.model import Model

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
SIDE_FILE = "weightsurgery/"
"""Starts the metadata keys under which an emitted adapter keeps the configs that its fine-tune changed."""
MERGE_FIRST = "Merge it with PEFT's merge_and_unload, and pass the merged model as --tuned."

# Initialisations that leave the base model as it was. The others subtract their first factors from it.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
_HARMLESS = ("use_rslora", "use_dora", "eva_config", "megatron_config", "runtime_config")
_UNSUPPORTED = ("alora_invocation_tokens", "layer_replication")
# PEFT wraps a module once for each targeted parameter, in the order in which the module registers them.
_EXPERT_PARAMETERS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")


def in_wrapping_order(parameters: Iterable[str]) -> list[str] | None:
    """The parameters of one module, from the innermost wrapper's outwards. None if only the module's code can tell."""
    listed = list(parameters)
    if len(listed) == 1:
        return listed
    return sorted(listed, key=_EXPERT_PARAMETERS.index) if set(listed) <= set(_EXPERT_PARAMETERS) else None


def _ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


@dataclass(frozen=True)
class AdapterConfig:
    settings: Document

    @classmethod
    def of(cls, file: Model) -> "AdapterConfig":
        """The config beside an adapter's weights. Kinds of adapter that cannot be applied are refused by name."""
        text, label = (file.files or file.nearby).get(CONFIG), file.label
        if not text:
            raise SurgeryError(f"{label} holds LoRA factors, but no {CONFIG} with their scale. Name its folder.")
        settings = documents.parse(text, f"{CONFIG} of {label}")
        if settings.get("peft_type") != "LORA":
            raise SurgeryError(
                f"{label} is a PEFT adapter of type {settings.get('peft_type')}, not LoRA. {MERGE_FIRST}"
            )
        start = settings.get("init_lora_weights")
        if start not in _PLAIN_STARTS:
            raise SurgeryError(
                f"{label} was initialised with {start}, so it assumes a changed base model. {MERGE_FIRST}"
            )
        for name, value in settings.items():
            is_variant = name.startswith("use_") or name.endswith("_config") or name in _UNSUPPORTED
            if value and is_variant and name not in _HARMLESS:
                raise SurgeryError(f"{label} uses {name}, a LoRA variant that is not supported. {MERGE_FIRST}")
        return cls(settings)

    def _patterned(self, key: str, name: str, default: float) -> float:
        """The value of the first pattern that fits the end of the name, from a dot on."""
        patterns = self.settings.get(key) or {}
        return next((value for pattern, value in patterns.items() if re.search(rf"(^|\.)({pattern})$", name)), default)

    def rank(self, name: str) -> int:
        """Of a module, or of a targeted parameter."""
        return int(self._patterned("rank_pattern", name, self.settings["r"]))

    def scale(self, name: str) -> float:
        rank, alpha = self.rank(name), float(self._patterned("alpha_pattern", name, self.settings["lora_alpha"]))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def keeps_a_copy_of(self, name: str) -> bool:
        """Whether a tensor lies in one of `modules_to_save`, of which PEFT trains a copy that is tied to nothing."""
        parts = name.split(".")
        modules = (".".join(parts[:count]) for count in range(1, len(parts)))
        endings = tuple(map(str, self.settings.get("modules_to_save") or ()))
        return any(module.endswith(endings) for module in modules)

    def targeted_parameters(self, module: str) -> list[str]:
        """The parameters of a module that `target_parameters` adapts. Empty if it is adapted as a module."""
        targets = [str(target).rpartition(".") for target in self.settings.get("target_parameters") or ()]
        if named := [leaf for owner, _, leaf in targets if owner and _ends_with(module, owner)]:
            return list(dict.fromkeys(named))
        modules = self.settings.get("target_modules") or ()
        if isinstance(modules, str):
            is_module = (modules == "all-linear" and "expert" not in module) or bool(re.fullmatch(modules, module))
        else:
            is_module = any(_ends_with(module, str(ending)) for ending in modules)
        return [] if is_module else [leaf for owner, _, leaf in targets if not owner]

    def trained_tokens(self, module: str) -> list[int]:
        """The rows of a token table that `trainable_token_indices` replaces."""
        stated = self.settings["trainable_token_indices"]
        if isinstance(stated, dict):
            stated = next(ids for ending, ids in stated.items() if module.endswith(ending))
        return list(map(int, stated))

    @property
    def _version(self) -> Version:
        """Of the PEFT that saved it. Before 0.18 it did not say."""
        return Version(str(self.settings.get("peft_version") or "0").partition("@")[0])

    @property
    def swaps_expert_sides(self) -> bool:
        """Before 0.19, PEFT took every expert's matrix to be (inputs, outputs)."""
        return self._version.release < (0, 19)

    @property
    def doubles_attention_output(self) -> bool:
        """Before 0.22, PEFT added the update of nn.MultiheadAttention's `out_proj` twice, and it still does for those.

        Development versions had the fix from 0.21.1 on.
        """
        return self._version.release < ((0, 21, 1) if self._version.is_devrelease else (0, 22))
