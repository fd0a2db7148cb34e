"""The student's trainable residual: PEFT's LoRA on its linear layers."""

import contextlib
import re
import tempfile
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import save
from torch import nn
from transformers.pytorch_utils import Conv1D

import weightsurgery as ws
from trainers.failures import writing

_SCALE = 2
# A network with no more linear layers than this is a convolutional one, and they are only its heads.
_MOST_HEAD_LAYERS = 4
_PEFT_PREFIX = "base_model.model."


def adaptable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The linear layers by name, and in a convolutional network the ungrouped convolutions too."""
    # nn.MultiheadAttention reads its output projection's weight, and never calls that layer.
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    modules = {name: module for name, module in model.named_modules() if module not in uncalled}
    linear = {name: module for name, module in modules.items() if isinstance(module, (nn.Linear, Conv1D))}
    if len(linear) > _MOST_HEAD_LAYERS:
        return linear
    convolutions = {name: each for name, each in modules.items() if isinstance(each, nn.Conv2d) and each.groups == 1}
    return linear | convolutions


class Lora:
    """Adapts the named layers of a model in place: each one's output gains 2·B·A·x, with B starting at zero."""

    def __init__(self, model: nn.Module, names: Collection[str], rank: int) -> None:
        self._config = _config({name: model.get_submodule(name) for name in names}, rank)
        # This gives the names that a PeftModel has, and no model config, by which PEFT would reinterpret the targets.
        self._holder = nn.ModuleDict({"base_model": nn.ModuleDict({"model": model})})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right for each layer by itself.
            peft.inject_adapter_in_model(self._config, self._holder)
        self._layers: dict[str, Any] = {name: model.get_submodule(name) for name in names}
        for layer in self._layers.values():
            # Beside a frozen bfloat16 weight the factors still train in float32, and autocast does the casting.
            layer.lora_A.float()
            layer.lora_B.float()
            layer.cast_input_dtype_enabled = False

    def parameters(self) -> list[nn.Parameter]:
        factors = [factor for layer in self._layers.values() for factor in (layer.lora_A, layer.lora_B)]
        return [parameter for factor in factors for parameter in factor.parameters()]

    def changed_layers(self) -> list[str]:
        """The names of the layers whose B has left zero."""
        return [name for name, layer in self._layers.items() if layer.lora_B["default"].weight.any()]

    @contextlib.contextmanager
    def as_residual(self) -> Iterator[ws.Residual | None]:
        """The adapter of the layers that changed, if any did. It is read from temporary files, within the block."""
        changed = {_PEFT_PREFIX + name for name in self.changed_layers()}
        if not changed:
            yield None
            return
        state = peft.get_peft_model_state_dict(self._holder, save_embedding_layers=False)
        kept = {key: tensor.contiguous() for key, tensor in state.items() if key.partition(".lora_")[0] in changed}
        with tempfile.TemporaryDirectory() as folder:
            with writing(Path(folder), "Free some space there or set TMPDIR, then repeat the command."):
                Path(folder, "adapter_model.safetensors").write_bytes(save(kept))
                self._config.save_pretrained(folder)
            yield ws.load_residual(folder)


def _config(layers: dict[str, Any], rank: int) -> Any:
    """A layer with fewer outputs than `rank` gets only that many."""
    outputs = {name: layer.nf if isinstance(layer, Conv1D) else len(layer.weight) for name, layer in layers.items()}
    lower_ranks = {re.escape(name): count for name, count in outputs.items() if count < rank}
    return peft.LoraConfig(
        r=rank,
        lora_alpha=_SCALE * rank,
        target_modules="|".join(re.escape(_PEFT_PREFIX + name) for name in layers),
        rank_pattern=lower_ranks,
        alpha_pattern={pattern: _SCALE * own for pattern, own in lower_ranks.items()},
    )
