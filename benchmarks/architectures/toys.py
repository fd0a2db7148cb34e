"""Builds and caches the toy of an architecture: a source, its sibling, two fine-tunes and two adapters."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.architectures import catalogue, live, shrink
from benchmarks.architectures.outcomes import one_line

MOST_VALUES = 4_000_000
# The size of each change, as a share of the size of the tensor.
SIBLING_DISTANCE = 0.2
TUNING_DISTANCE = 0.05
# The spread of the noise that gives values to parameters which start as zeros or constants.
SPREAD = 0.02

_RECORD = "toy.json"


@dataclasses.dataclass(frozen=True)
class Toy:
    """The cached inputs of one architecture.

    `folder` holds the models `source`, `target`, `tuned` and `second`, and the adapters `lora` and `head`. Under
    `live/` are the weights that each had when it was loaded.
    """

    model_type: str
    folder: Path
    class_name: str
    group: str
    configs: dict[str, dict[str, Any]]  # The settings of `source` and `target`, as loaded.
    unmade_adapters: dict[str, str]  # Why PEFT could not make or reload each.

    def weights(self, name: str) -> live.Weights:
        return load_file(self.folder / "live" / f"{name}.safetensors")

    def load(self, name: str) -> Any:
        return live.load_model(self.class_name, self.folder / name)


def cached_toy(model_type: str, work: Path) -> Toy | str:
    """The toy of a model type, built on first use, or the reason why there is none."""
    folder = work / "toys" / model_type
    path = folder / _RECORD
    versions = {"transformers": transformers.__version__, "peft": peft.__version__}
    if not path.exists() or json.loads(path.read_text())["versions"] != versions:
        record = {"versions": versions} | _build(model_type, folder)
        path.write_text(json.dumps(record))
    record = json.loads(path.read_text())
    return str(record["failure"]) if "failure" in record else Toy(model_type, folder, **record["toy"])


def config_of(model: Any) -> dict[str, Any]:
    """The settings of a loaded model, as they read after a trip through JSON."""
    settings: dict[str, Any] = json.loads(model.config.to_json_string(use_diff=False))
    return settings


def _build(model_type: str, folder: Path) -> dict[str, Any]:
    """Build a toy from the first class and recipe that work. Returns its record, or the first failure."""
    failures = []
    for class_name in catalogue.class_names(model_type):
        for recipe in shrink.RECIPES:
            shutil.rmtree(folder, ignore_errors=True)
            (folder / "live").mkdir(parents=True)
            torch.manual_seed(0)
            try:
                _save_source(_small_model(model_type, class_name, recipe), folder)
                return {"toy": _save_relatives(model_type, class_name, folder)}
            except Exception as error:  # Each architecture rejects a config in its own way.
                failures.append(one_line(error))
    return {"failure": failures[0]}


def _small_model(model_type: str, class_name: str, recipe: shrink.Recipe) -> Any:
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        outline = model_class(shrink.toy_config(model_type, recipe))
    size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if not 0 < size <= MOST_VALUES:
        raise ValueError(f"The toy would hold {size:,} values.")
    return model_class(shrink.toy_config(model_type, recipe)).float()


@torch.no_grad()
def _save_source(model: Any, folder: Path) -> None:
    for parameter in _trainable(model):
        # A parameter that the architecture never initialises holds whatever was in memory.
        parameter.masked_fill_(~(parameter.abs() < 1e4), 0)
        parameter += SPREAD * torch.randn_like(parameter)
    model.save_pretrained(folder / "source")
    loaded = live.load_model(type(model).__name__, folder / "source")
    _require_equal(live.effective_weights(model), live.effective_weights(loaded))
    _save_live(loaded, folder, "source")


@torch.no_grad()
def _save_relatives(model_type: str, class_name: str, folder: Path) -> dict[str, Any]:
    """Save the sibling, the fine-tunes and the adapters of the source. Returns the fields of the `Toy`."""
    loaded = {"source": live.load_model(class_name, folder / "source")}
    for name, distance in (("target", SIBLING_DISTANCE), ("tuned", TUNING_DISTANCE), ("second", TUNING_DISTANCE)):
        model = live.load_model(class_name, folder / "source")
        _train(model, distance)
        if name == "target":
            _set_apart(model)
        model.save_pretrained(folder / name)
        loaded[name] = live.load_model(class_name, folder / name)
        _save_live(loaded[name], folder, name)
    unmade = {}
    for name in ("lora", "head"):
        try:
            _save_adapter(class_name, folder, name)
        except Exception as error:  # PEFT has no exception of its own for a model that it does not support.
            unmade[name] = one_line(error)
    return {
        "class_name": class_name,
        "group": catalogue.group(model_type, class_name),
        "configs": {name: config_of(loaded[name]) for name in ("source", "target")},
        "unmade_adapters": unmade,
    }


def _trainable(model: Any) -> list[torch.Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad and parameter.is_floating_point()]


def _train(model: Any, distance: float) -> None:
    """Stand in for training by adding noise to every trainable parameter."""
    for parameter in _trainable(model):
        size = max(float(parameter.square().mean().sqrt()), SPREAD) if parameter.numel() else 0
        parameter += distance * size * torch.randn_like(parameter)


def _set_apart(sibling: Any) -> None:
    """Give the sibling a setting and BatchNorm statistics of its own, which a result must keep."""
    for config in (sibling.config, *vars(sibling.config).values()):
        # Some architectures require their sub-configs to agree on it.
        if isinstance(getattr(config, "initializer_range", None), float):
            config.initializer_range /= 2
    for name, buffer in sibling.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer += SIBLING_DISTANCE * torch.rand_like(buffer)


def _save_adapter(class_name: str, folder: Path, name: str) -> None:
    base = live.load_model(class_name, folder / "source")
    settings = {"target_modules": "all-linear"} if name == "lora" else _saving_the_head(base, folder)
    adapter = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, **settings))
    for parameter_name, parameter in adapter.named_parameters():
        if ".lora_B." in parameter_name:
            parameter.normal_(std=SPREAD / 4)
    _train(adapter, TUNING_DISTANCE)
    try:
        adapter.save_pretrained(folder / name)
    except NotImplementedError:  # PEFT took a layer's name for that of a token embedding, and the model has none.
        adapter.save_pretrained(folder / name, save_embedding_layers=False)
    loaded = live.load_adapter(live.load_model(class_name, folder / "source"), folder / name)
    _require_equal(live.effective_weights(adapter.get_base_model()), live.effective_weights(loaded))
    _save_live(loaded, folder, name)


def _saving_the_head(model: Any, folder: Path) -> dict[str, Any]:
    """LoRA settings that save the head whole. Where "all-linear" did not work, the LoRA is on one layer."""
    plain_layers = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d)
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module) in plain_layers and getattr(module, "groups", 1) == 1
    }
    head = _head_name(model, layers)
    all_linear_works = (folder / "live" / "lora.safetensors").exists()
    body = {name: module for name, module in layers.items() if name != head}
    body_has_linear_layers = any(isinstance(module, torch.nn.Linear) for module in body.values())
    if body and not (all_linear_works and body_has_linear_layers):
        return {"target_modules": [next(iter(body))], "modules_to_save": [head]}
    return {"target_modules": "all-linear", "modules_to_save": [head]}


def _head_name(model: Any, layers: dict[str, Any]) -> str:
    """The output embedding, else the last layer outside the base model, else the last linear layer or convolution."""
    embedding = model.get_output_embeddings()
    is_container = isinstance(embedding, torch.nn.ModuleList | torch.nn.ModuleDict)
    names = [name for name, module in model.named_modules() if module is embedding and not is_container]
    in_the_base = set(model.base_model.modules())
    names = names or [name for name, module in layers.items() if module not in in_the_base]
    names = names or [name for name, module in layers.items() if isinstance(module, torch.nn.Linear)] or list(layers)
    if not names:
        raise ValueError("The model has no head, linear layer or convolution.")
    return str(names[-1])


def _require_equal(saved: live.Weights, loaded: live.Weights) -> None:
    for name in sorted(saved.keys() | loaded.keys()):
        if name not in saved or name not in loaded or not torch.equal(saved[name], loaded[name]):
            raise ValueError(f"{name} does not survive saving and loading.")


def _save_live(model: Any, folder: Path, name: str) -> None:
    weights = live.effective_weights(model)
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in weights.items()}
    save_file(copies, folder / "live" / f"{name}.safetensors")
