"""The original Grounding DINO code's names for its encoder, in transformers' terms.

transformers converts these in a one-off script and not at load time, so it cannot be asked.
"""

import re
from collections.abc import Iterable

_FEED_FORWARD = {"linear1": "fc1", "linear2": "fc2"}
_STACKS = {
    "layers": ("deformable_layer", {**_FEED_FORWARD, "norm1": "self_attn_layer_norm", "norm2": "final_layer_norm"}),
    "text_layers": (
        "text_enhancer_layer",
        {**_FEED_FORWARD, "norm1": "layer_norm_before", "norm2": "layer_norm_after"},
    ),
    "fusion_layers": (
        "fusion_layer",
        {
            form.format(short): form.format(long)
            for short, long in (("v", "vision"), ("l", "text"))
            for form in ("{}_proj", "values_{}_proj", "out_{}_proj", "layer_norm_{}")
        }
        | {"gamma_v": "vision_param", "gamma_l": "text_param"},
    ),
}
_ENCODER = re.compile(r"transformer\.encoder\.(layers|text_layers|fusion_layers)\.(\d+)\.(.+)")
_QUERY = re.compile(r"(.*\.text_enhancer_layer\.self_attn\.)query\.(weight|bias)")
_PROJECTIONS = ("query", "key", "value")


def in_transformers_names(names: Iterable[str]) -> bool:
    return any(".fusion_layer.attn." in name or ".deformable_layer." in name for name in names)


def translate(name: str) -> str:
    if found := _ENCODER.fullmatch(name):
        module, parts = _STACKS[found[1]]
        rest = ".".join(parts.get(part, part) for part in found[3].split("."))
        return f"model.encoder.layers.{found[2]}.{module}.{rest}"
    return name.replace("transformer.decoder.ref_point_head.", "model.decoder.reference_points_head.")


def packed_names(name: str) -> tuple[str, list[str]]:
    """For a text layer's query: the tensor that the original code packs it into, and all that it packs there."""
    found = _QUERY.fullmatch(name)
    if not found:
        return name, []
    return f"{found[1]}in_proj_{found[2]}", [f"{found[1]}{part}.{found[2]}" for part in _PROJECTIONS]
