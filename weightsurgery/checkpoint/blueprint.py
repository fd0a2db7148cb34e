"""What transformers knows about a model from its config alone. Asking imports torch, so callers ask last."""

import importlib.util
import json
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

from weightsurgery.checkpoint.documents import Document

Layout = Literal["linear", "transposed", "embedding"]


class Blueprint:
    """A model without weights, built on the meta device."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self._model = model
        self._state = model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def memory_name(self, name: str) -> str:
        """The name under which `from_pretrained` would load a stored tensor."""
        from transformers.core_model_loading import rename_source_key

        if name in self._state:
            return name
        return str(rename_source_key(name, self._renamings, [], self._model.base_model_prefix, self._state)[0])

    def converted(self, names: Iterable[str]) -> list[str]:
        """The stored tensors that `from_pretrained` fuses, splits or transposes, as it does a mixture's experts."""
        from transformers.core_model_loading import rename_source_key

        return [n for n in names if n not in self._state and rename_source_key(n, self._renamings, self._converters)[1]]

    def has(self, name: str) -> bool:
        return name in self._state

    def tied(self, name: str) -> set[str]:
        """The other names, in memory, of the tensor that is stored as `name`."""
        ties, name = self._model.all_tied_weights_keys, self.memory_name(name)
        root = ties.get(name, name)
        return ({root} | {alias for alias, kept in ties.items() if kept == root}) - {name}

    def layout(self, module: str) -> Layout | None:
        """How LoRA factors relate to the weight of a module, by its name in memory; None if PEFT cannot adapt it."""
        import torch
        from transformers.pytorch_utils import Conv1D

        layer = self._model.get_submodule(module)
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
            return "linear" if getattr(layer, "groups", 1) == 1 else None
        plain_embedding = type(layer).forward is torch.nn.Embedding.forward
        return "embedding" if plain_embedding else "transposed" if isinstance(layer, Conv1D) else None


def blueprint(config: Document) -> Blueprint | None:
    """None if transformers is not installed or cannot build this model. A checkpoint's own code is never run."""
    if not isinstance(config.get("model_type"), str) or not importlib.util.find_spec("transformers"):
        return None
    return _build(json.dumps(config))


@lru_cache(maxsize=4)
def _build(text: str) -> Blueprint | None:
    import torch
    import transformers

    settings = json.loads(text)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            named = getattr(transformers, (settings.get("architectures") or ["-"])[0], None)
            return Blueprint(named(config) if named else transformers.AutoModel.from_config(config))
    except Exception:  # Any model's constructor may reject any config; the caller then reports the unmatched names.
        return None
    finally:
        transformers.logging.set_verbosity(verbosity)
