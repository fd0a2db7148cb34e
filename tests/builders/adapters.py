"""Adapters made by PEFT itself."""

import copy

import torch


def train_adapter(model, config, folder="adapter"):
    """Saves an adapter whose trainable tensors have all moved, and returns the live PEFT model."""
    import peft

    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(folder)
    return adapted
