"""One small decoder with a mixture, written by NumPy alone in each of the layouts in which files hold it."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

_EMBEDDING, _HEAD, _NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
_ATTENTION, _MLP, _EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp", "model.layers.1.mlp.experts"
_EXPERT_COUNT, _WIDTH, _RANK = 3, 16, 2

# Each layer of a fused model, with the name and number of rows of the separate layers in it.
_PROJECTIONS = {
    f"{_ATTENTION}.qkv_proj": {f"{_ATTENTION}.q_proj": 16, f"{_ATTENTION}.k_proj": 8, f"{_ATTENTION}.v_proj": 8},
    f"{_ATTENTION}.o_proj": {f"{_ATTENTION}.o_proj": 16},
    f"{_MLP}.gate_up_proj": {f"{_MLP}.gate_proj": 24, f"{_MLP}.up_proj": 24},
    f"{_MLP}.down_proj": {f"{_MLP}.down_proj": 16},
}
_EXPERT_LAYERS = {"gate_up_proj": {"gate_proj": 12, "up_proj": 12}, "down_proj": {"down_proj": 16}}
_GROUPS = _PROJECTIONS | {
    f"{_EXPERTS}.{expert}.{fused}": {f"{_EXPERTS}.{expert}.{layer}": rows for layer, rows in layers.items()}
    for expert in range(_EXPERT_COUNT)
    for fused, layers in _EXPERT_LAYERS.items()
}


def _inputs_of(layer):
    if not layer.endswith("down_proj"):
        return _WIDTH
    return 12 if layer.startswith(_EXPERTS) else 24


def separate_weights(rng, *, tied):
    """The decoder with every layer apart, in float64. If it is tied, it has no head of its own."""
    shapes = {
        f"{layer}.weight": (rows, _inputs_of(layer)) for group in _GROUPS.values() for layer, rows in group.items()
    }
    shapes |= {_EMBEDDING: (40, _WIDTH), _NORM: (_WIDTH,)} | ({} if tied else {_HEAD: (40, _WIDTH)})
    return {name: rng.normal(size=shape) for name, shape in shapes.items()}


class LowRankTune:
    """A fine-tune that an adapter holds exactly in any layout: layers that can be fused share their A."""

    def __init__(self, rng, source):
        self.factors = {}
        self.weights = {name: values + 0.05 * rng.normal(size=values.shape) for name, values in source.items()}
        for fused, layers in _GROUPS.items():
            down = 0.2 * rng.normal(size=(_RANK, _inputs_of(fused)))
            for layer, rows in layers.items():
                up = 0.2 * rng.normal(size=(rows, _RANK))
                self.factors[layer] = up, down
                self.weights[f"{layer}.weight"] = source[f"{layer}.weight"] + up @ down

    def fused_factors(self, fused):
        ups, downs = zip(*(self.factors[layer] for layer in _GROUPS[fused]), strict=True)
        return np.vstack(ups), downs[0]


@dataclass(frozen=True)
class Layout:
    fused_projections: bool = False
    fused_experts: bool = False
    tie_stored_twice: bool = False
    on_disk: bool = False

    def arranged(self, separate):
        """The float32 state dict that holds these separate weights."""
        state = dict(separate)

        def fuse(fused):
            return np.vstack([state.pop(f"{layer}.weight") for layer in _GROUPS[fused]])

        if self.fused_projections:
            for fused in _PROJECTIONS:
                state[f"{fused}.weight"] = fuse(fused)
        if self.fused_experts:
            for layer in _EXPERT_LAYERS:
                state[f"{_EXPERTS}.{layer}"] = np.stack(
                    [fuse(f"{_EXPERTS}.{index}.{layer}") for index in range(_EXPERT_COUNT)]
                )
        if self.tie_stored_twice:
            state.setdefault(_HEAD, state[_EMBEDDING])
        return _in_float32(state)

    def checkpoint(self, separate, folder):
        """A folder or a state dict."""
        if not self.on_disk:
            return self.arranged(separate)
        config = {"vocab_size": 40, "tie_word_embeddings": _HEAD not in separate}
        return _saved(folder, {"model.safetensors": self.arranged(separate), "config.json": config})

    def adapter(self, tune, folder):
        """The folder that PEFT would save from a model in this layout. Token tables and the norm are saved whole."""
        pairs = {}
        for fused, layers in _GROUPS.items():
            if fused in _PROJECTIONS and self.fused_projections:
                pairs[fused] = tune.fused_factors(fused)
            elif fused in _PROJECTIONS or not self.fused_experts:
                pairs |= {layer: tune.factors[layer] for layer in layers}
        config = {"peft_type": "LORA", "peft_version": "0.22.0", "r": _RANK, "lora_alpha": _RANK}
        config |= {"target_modules": list(pairs), "modules_to_save": ["embed_tokens", "lm_head", "norm"]}
        config["ensure_weight_tying"] = _HEAD not in tune.weights
        if self.fused_experts:
            config["target_parameters"] = [f"mlp.experts.{layer}" for layer in _EXPERT_LAYERS]
            for wrapper, layer in {f"{_EXPERTS}.base_layer": "gate_up_proj", _EXPERTS: "down_proj"}.items():
                ups, downs = zip(
                    *(tune.fused_factors(f"{_EXPERTS}.{index}.{layer}") for index in range(_EXPERT_COUNT)), strict=True
                )
                # The experts lie along the fastest axis of B, and the slowest of A.
                pairs[wrapper] = np.stack(ups, -1).reshape(len(ups[0]), -1), np.vstack(downs)
        state = {name: tune.weights.get(name, tune.weights[_EMBEDDING]) for name in (_EMBEDDING, _HEAD, _NORM)}
        for module, (up, down) in pairs.items():
            state |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        state = _in_float32({f"base_model.model.{name}": values for name, values in state.items()})
        return _saved(folder, {"adapter_model.safetensors": state, "adapter_config.json": config})


def _in_float32(state):
    return {name: values.astype(np.float32, order="C") for name, values in state.items()}


def _saved(folder, files):
    Path(folder).mkdir()
    for name, content in files.items():
        if name.endswith(".json"):
            Path(folder, name).write_text(json.dumps(content))
        else:
            save_file(content, Path(folder, name), {"format": "pt"})
    return Path(folder)
