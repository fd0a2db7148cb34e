"""What transformers knows about a model from its config alone. Asking imports torch, so callers ask last."""

import contextlib
import copy
import importlib.util
import inspect
import json
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError
from weightsurgery.model import configs
from weightsurgery.model.families.bypasses import bypassed_layers
from weightsurgery.model.families.tracing import traced
from weightsurgery.tensors.tensor import Shape, Tensor

LayerKind = Literal["linear", "transposed", "embedding"]
"""How a layer holds its weight: (outputs, inputs), (inputs, outputs) as GPT-2's Conv1D does, or one row a token."""

_WORKING_VERSIONS = "transformers>=5.27,<6"
_PRIVATE_API = {
    "transformers.conversion_mapping": ("get_model_conversion_mapping",),
    "transformers.core_model_loading": ("WeightConverter", "WeightRenaming", "dot_natural_key", "rename_source_key"),
}


@dataclass(frozen=True)
class Loaded:
    tensors: dict[str, Tensor]
    """By their names in memory, as views over the stored ones. Names that the model does not know are only renamed."""
    unreadable: list[Tensor]
    """Stored tensors that the loader changes in a way that no view can follow."""


class Loader:
    """`from_pretrained` for one config, on a model without weights."""

    def __init__(self, model: Any, settings: Document) -> None:
        mapping, self._loading = _private_api()
        self._model, self._settings, self._state = model, settings, model.state_dict(keep_vars=True)
        self._rules = mapping.get_model_conversion_mapping(model)
        self._renamings = [rule for rule in self._rules if isinstance(rule, self._loading.WeightRenaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, self._loading.WeightConverter)]

    def __contains__(self, name: str) -> bool:
        return name in self._state

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of the tensors in memory, in the order in which the model registers them."""
        return {name: tuple(tensor.shape) for name, tensor in self._state.items()}

    def _route(self, name: str, *, on_disk: bool) -> tuple[str, str | None]:
        """A stored name's name in memory, and the pattern of the converter that takes it there, if one does."""
        if name in self._state and not on_disk:
            return name, None
        prefix = self._model.base_model_prefix
        renamed, pattern = self._loading.rename_source_key(name, self._renamings, self._converters, prefix, self._state)
        if renamed not in self._state and name in self._state:
            return name, None
        return renamed, pattern

    def memory_name(self, name: str) -> str:
        """Of a tensor that may have its name on disk or its name in memory."""
        return self._route(name, on_disk=False)[0]

    def load(self, stored: Mapping[str, Tensor], *, on_disk: bool) -> Loaded:
        """The tensors as the model would hold them. Unless `on_disk`, a name that it knows is taken to be its own."""
        tensors: dict[str, Tensor] = {}
        groups: dict[str, list[tuple[str, str, Tensor]]] = {}
        for name in sorted(stored, key=self._loading.dot_natural_key):
            renamed, pattern = self._route(name, on_disk=on_disk)
            if pattern is not None and renamed in self._state:
                groups.setdefault(renamed, []).append((name, pattern, stored[name]))
            else:
                tensors.setdefault(name if pattern is not None or renamed in tensors else renamed, stored[name])
        unreadable = []
        for renamed, members in groups.items():
            converted = self._converted(renamed, members)
            tensors |= converted or {}
            unreadable += [] if converted else [tensor for *_, tensor in members]
        return Loaded(tensors, unreadable)

    def _converted(self, name: str, members: list[tuple[str, str, Tensor]]) -> dict[str, Tensor] | None:
        converter = [rule for rule in self._converters if members[0][1] in rule.source_patterns][-1]
        tensors = [tensor for *_, tensor in members]
        is_conditional = all(getattr(operation, "check_dims", False) for operation in converter.operations)
        if is_conditional and tensors[0].shape == tuple(self._state[name].shape):
            return {name: tensors[0]}

        def convert(stand_ins: list[Any]) -> dict[str, Any]:
            fresh = copy.deepcopy(converter)
            for (stored_name, pattern, _), stand_in in zip(members, stand_ins, strict=True):
                fresh.add_tensor(name, stored_name, pattern, stand_in)
            results = fresh.convert(name, model=self._model, config=self._model.config)
            return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

        return traced(convert, tensors, lambda key: tuple(self._state[key].shape))

    def stored_name(self, neighbours: Collection[str]) -> Callable[[str], str]:
        """Gives a name in memory the spelling that it would have on disk among these stored names."""
        reverse = [rule.reverse_transform() for rule in reversed(self._renamings)]
        modules = {name.partition(".")[0] for name in neighbours}

        def spell(name: str) -> str:
            on_disk = name
            for rule in reverse:
                renamed = rule.rename_source_key(on_disk)[0]
                if renamed.partition(".")[0] in modules and self._route(renamed, on_disk=True) == (name, None):
                    on_disk = renamed
            return on_disk

        return spell

    @cached_property
    def tie_groups(self) -> list[list[str]]:
        """The names in memory of each tensor that has several."""
        declared = self._model.all_tied_weights_keys
        groups: dict[int, list[str]] = {}
        for name in sorted(self._state, key=declared.__contains__):
            root = declared.get(name, name)
            groups.setdefault(id(self._state.get(declared.get(root, root), self._state[name])), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def unties_cleanly(self) -> bool:
        """Whether turning `tie_word_embeddings` off changes nothing but ties. In T5 it also changes the logits."""
        before, after = (loaded_settings(each) for each in (self._settings, configs.untied(self._settings)))
        if before is None or after is None or configs.untied(before) != configs.untied(after):
            return False
        forwards = {inspect.unwrap(type(module).forward) for module in self._model.modules()}
        return not any("tie_word_embeddings" in forward.__code__.co_names for forward in forwards)

    @property
    def modules(self) -> list[str]:
        return [name for name, _ in self._model.named_modules()]

    def copy_of_model(self) -> Any:
        import torch

        model = copy.deepcopy(self._model)
        for module in model.modules():  # Old constructors make a few parameters on the CPU, whatever the device.
            for name, parameter in module.named_parameters(recurse=False):
                if not parameter.is_meta:
                    setattr(module, name, torch.nn.Parameter(parameter.to("meta"), requires_grad=False))
        return model

    @cached_property
    def _bypassed(self) -> set[str]:
        return bypassed_layers(self._model)

    def is_only_called(self, module: str) -> bool:
        """Whether the model uses a module through its call alone, so that a wrapper can stand in for it."""
        import torch

        layer, parent = (self._model.get_submodule(name) for name in (module, module.rpartition(".")[0]))
        is_container = type(layer).forward is torch.nn.Module.forward or hasattr(layer, "__getitem__")
        # nn.MultiheadAttention reads its projection's weight.
        return not is_container and module not in self._bypassed and not isinstance(parent, torch.nn.MultiheadAttention)

    def layer_kind(self, module: str) -> LayerKind | None:
        """Of a module, by its name in memory; None if a LoRA on it would not compute what a changed weight does."""
        import torch
        from transformers.pytorch_utils import Conv1D

        layer = self._model.get_submodule(module)
        if not self.is_only_called(module) or getattr(layer, "groups", 1) != 1 or any(layer.children()):
            return None
        plain: dict[Any, LayerKind] = {torch.nn.Embedding: "embedding", Conv1D: "transposed", torch.nn.Linear: "linear"}
        plain |= dict.fromkeys((torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d), "linear")
        kind = next((kind for usual, kind in plain.items() if type(layer).forward is usual.forward), None)
        if kind == "embedding" and hasattr(layer, "embed_scale"):  # PEFT would scale its update by that.
            return None
        return kind or ("linear" if isinstance(layer, torch.nn.Linear) and _computes_a_product(layer) else None)

    def is_conv1d(self, module: str) -> bool:
        """Whether a module is GPT-2's linear layer, which holds its weight as (inputs, outputs)."""
        from transformers.pytorch_utils import Conv1D

        return isinstance(self._model.get_submodule(module), Conv1D)

    def transposes_experts(self, module: str) -> bool:
        """Whether a module says that it holds its experts' matrices as (inputs, outputs)."""
        return bool(getattr(self._model.get_submodule(module), "is_transposed", False))


def _computes_a_product(layer: Any) -> bool:
    """Whether a subclass of Linear with a forward pass of its own still gives x Wᵀ, on a small stand-in for W."""
    import torch

    small, inputs = copy.copy(layer), torch.arange(-6.0, 6, device="cpu").reshape(1, 3, 4)
    small._parameters = {"weight": torch.arange(8.0, device="cpu").reshape(2, 4), "bias": None}
    try:
        return bool(torch.equal(small.forward(inputs), inputs @ small.weight.T))
    except Exception:  # It needs more than a weight and an input.
        return False


def is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


def knows(config: Document) -> bool:
    """Whether transformers is installed and has code of its own for this kind of model."""
    if not isinstance(config.get("model_type"), str) or not is_installed():
        return False
    import transformers

    return config["model_type"] in transformers.CONFIG_MAPPING


def loader_for(config: Document) -> Loader | None:
    """None if transformers is not installed or cannot build this model. A checkpoint's own code is never run."""
    if not knows(config):
        return None
    _private_api()
    return _build(json.dumps(config))


def loaded_settings(config: Document) -> Document | None:
    """Every setting as transformers understands it, with defaults filled in; None if it cannot say."""
    if not knows(config):
        return None
    try:
        with _quietly():
            return dict(json.loads(_config_object(config).to_json_string(use_diff=False)))
    except Exception:  # Any model's config class may reject any config.
        return None


def _private_api() -> list[ModuleType]:
    try:
        modules = list(map(importlib.import_module, _PRIVATE_API))
        for module, names in zip(modules, _PRIVATE_API.values(), strict=True):
            for name in names:
                getattr(module, name)
    except (ImportError, AttributeError) as error:
        raise SurgeryError(
            f"This job needs to know how transformers renames and fuses tensors, and the installed version does not "
            f"say ({error}). Install one that does: pip install '{_WORKING_VERSIONS}'"
        ) from None
    return modules


def _config_object(config: Document) -> Any:
    import transformers

    with tempfile.TemporaryDirectory() as folder:  # Only on reading a file does transformers decode every value.
        Path(folder, configs.CONFIG).write_text(json.dumps(config))
        loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    loaded.name_or_path = ""
    return loaded


@lru_cache(maxsize=4)
def _build(text: str) -> Loader | None:
    import torch
    import transformers

    settings = json.loads(text)
    try:
        with _quietly(), torch.device("meta"):
            config, named = _config_object(settings), getattr(transformers, configs.architecture(settings) or "-", None)
            return Loader(named(config) if named else transformers.AutoModel.from_config(config), settings)
    except Exception:  # Any model's constructor may reject any config; the caller then reports what it lacks.
        return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
