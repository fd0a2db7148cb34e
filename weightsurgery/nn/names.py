"""A live model's tensors under the names that they have on disk."""

import sys

import torch


def disk_names(model: torch.nn.Module) -> dict[str, str]:
    """What `save_pretrained` would call each entry of the state dict, except those that it fuses or splits."""
    transformers, state = sys.modules.get("transformers"), model.state_dict()
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return {name: name for name in state}
    from transformers.core_model_loading import revert_weight_conversion

    stand_ins = {name: torch.empty_like(tensor, device="meta") for name, tensor in state.items()}
    saved = {id(tensor): name for name, tensor in revert_weight_conversion(model, dict(stand_ins)).items()}
    return {name: saved[id(tensor)] for name, tensor in stand_ins.items() if id(tensor) in saved}
