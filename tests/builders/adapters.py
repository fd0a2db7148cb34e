"""Adapters made and run by PEFT itself. It is imported on use, since that takes seconds."""

import copy

import torch


def _wrapped(model, config):
    import peft

    return peft.get_peft_model(copy.deepcopy(model), copy.deepcopy(config))


def _trainable(adapted):
    return {name: parameter for name, parameter in adapted.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def train_adapter(model, config, folder="adapter", *, amount=0.05):
    """Saves an adapter whose trainable tensors have all moved, and returns the live PEFT model.

    Those that are no LoRA factors move by `amount`.
    """
    torch.manual_seed(len(folder))
    adapted = _wrapped(model, config)
    for name, parameter in _trainable(adapted).items():
        parameter += (0.05 if "lora_" in name else amount) * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


@torch.no_grad()
def moved_by_peft(adapted, config, *, source, target, scale=1.0):
    """The live model for target + scale · (adapted − source): the same factors, and each whole copy's change."""
    untrained, moved = _wrapped(source, config), _wrapped(target, config)
    for name, parameter in _trainable(moved).items():
        trained = adapted.get_parameter(name)
        if "lora_" not in name:
            parameter += scale * (trained - untrained.get_parameter(name))
        else:
            parameter.copy_(trained * (scale if "_B." in name else 1))
    return moved


def with_adapter(model, folder):
    """The live PEFT model of a saved adapter on a copy of the model."""
    import peft

    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)
