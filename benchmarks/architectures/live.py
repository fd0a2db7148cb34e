"""Loads models as their users do, and reads the weights and the outputs of live models and adapters."""

import inspect
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.lora import layer as lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

Weights = dict[str, torch.Tensor]

_ADAPTER = "default"


class LoadError(Exception):
    """transformers loaded a folder, but not every weight of the model came from it."""


def load_model(class_name: str, folder: Path) -> Any:
    model, report = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    for problem in ("missing_keys", "mismatched_keys"):
        if report[problem]:
            raise LoadError(f"{len(report[problem])} {problem}, such as {min(map(str, report[problem]))}")
    return model


def load_adapter(base: Any, folder: Path) -> Any:
    """The base model with the adapter's layers in it."""
    return peft.PeftModel.from_pretrained(base, folder).eval().get_base_model()


def effective_weights(module: Any) -> Weights:
    """The parameters and stored buffers that a module computes with, under each of their names without PEFT.

    Each of PEFT's wrappers adds its own update to its own name. `merge_and_unload` would instead write the update
    into a tied weight, and so change the layers that share it.
    """
    if isinstance(module, ModulesToSaveWrapper):
        return effective_weights(module.modules_to_save[_ADAPTER])
    if isinstance(module, TrainableTokensWrapper):
        return effective_weights(module.token_adapter)
    if isinstance(module, TrainableTokensLayer):
        return effective_weights(module.base_layer) | {"weight": module.get_merged_weights([_ADAPTER]).detach()}
    if isinstance(module, lora.LoraLayer):
        return _with_lora(module)
    own = [*module.named_parameters(recurse=False, remove_duplicate=False)]
    own += module.named_buffers(recurse=False, remove_duplicate=False)
    weights = {name: tensor.detach() for name, tensor in own if name not in module._non_persistent_buffers_set}
    # named_children() would leave out a second name of the same child.
    for prefix, child in module._modules.items():
        if child is not None:
            weights |= {f"{prefix}.{name}": tensor for name, tensor in effective_weights(child).items()}
    return weights


def _with_lora(layer: Any) -> Weights:
    if layer.lora_variant or layer.lora_bias.get(_ADAPTER):
        raise NotImplementedError("Only the plain LoRA is read, without DoRA or a bias of its own.")
    if isinstance(layer, lora.ParamWrapper):
        name = layer.parameter_name
    elif isinstance(layer, lora.MultiheadAttention):
        name = "in_proj_weight"
    else:
        name = "weight"
    weights = effective_weights(layer.base_layer)
    # A parametrized weight, as under weight normalisation, has no entry of its own.
    before = weights[name] if name in weights else getattr(layer.base_layer, name).detach()
    return weights | {name: before + layer.get_delta_weight(_ADAPTER).detach()}


def assign_weights(model: Any, weights: Weights) -> None:
    """Give each name its own tensor, which undoes any tie."""
    model.load_state_dict(weights, assign=True, strict=False)


def outputs(model: Any) -> torch.Tensor:
    """The model's first float output on a fixed text, image or sound. Raises if the model needs other inputs."""
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.tensor([[5, 9, 4, 17, 25, 8, 30, 12]])
    inputs = {name: tokens for name in ("input_ids", "decoder_input_ids") if name in accepted}
    torch.manual_seed(0)
    config = model.config
    if model.main_input_name == "pixel_values":
        side = getattr(getattr(config, "vision_config", config), "image_size", None) or 64
        inputs["pixel_values"] = torch.randn(1, 3, *([side, side] if isinstance(side, int) else side))
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(1, 4000)
    with torch.no_grad():
        result = model.eval()(**inputs)
    values = result.values() if isinstance(result, dict) else [result]
    return next(value for value in values if torch.is_tensor(value) and value.is_floating_point()).double()
