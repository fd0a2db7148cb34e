"""Layers that one file stores apart and another fuses: q, k and v; gate and up; a mixture's experts.

A model's weights are always the separate layers, so that every method gives one result for either layout.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from weightsurgery.model.families import grounding_dino
from weightsurgery.model.weight import Role, Weight
from weightsurgery.tensors.rearrange import columns, concatenated, section, side_by_side, stacked, unstacked
from weightsurgery.tensors.tensor import Tensor

_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
# What mixtures call their experts' two tensors: most, Granite, and Aria.
_GATE_UP_AND_DOWN = (("gate_up_proj", "down_proj"), ("input_linear", "output_linear"), ("fc1", "fc2"))
_FUSED_LAYER = re.compile(r"(.*\.|)(qkv_proj|gate_up_proj)\.(weight|bias)")
_FIRST_OF_LAYERS = re.compile(r"(.*\.|)(q_proj|gate_proj)\.(weight|bias)")
_EXPERTS = re.compile(r"(.*?\.)(\w+)(\.weight)?")
_OF_A_MIXTURE = re.compile(r"expert|moe|(in|out)put_linear")
_FIRST_EXPERT = re.compile(r"(.*experts\.)0\.(\w+)\.weight")


class _Experts(NamedTuple):
    module: str
    layer: str

    def name(self, index: int, layer: str | None = None) -> str:
        return f"{self.module}{index}.{layer or self.layer}.weight"


def split(name: str, role: Role, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """A fused tensor as a view over the weights in it. None for any other, or if its neighbours do not show how."""
    tensor = tensors[name]
    if len(tensor.shape) == 3:
        return _split_experts(name, tensors) if role is Role.MATRIX and holds_experts(name) else None
    if "_proj" not in name or role not in (Role.MATRIX, Role.VECTOR) or not tensor.size or not tensor.shape:
        return None
    sizes = _rows_of_layers(name, tensors)
    if not sizes or any(layer in tensors for layer in sizes):
        return None
    parts = _row_blocks(tensor, list(sizes.values()))
    return concatenated([Weight(layer, part, role, stored_as=name) for layer, part in zip(sizes, parts, strict=True)])


def holds_experts(name: str) -> bool:
    """Whether a tensor of three axes is a stack of experts' matrices, and not a convolution."""
    return bool(_OF_A_MIXTURE.search(name)) and "conv" not in name


def _row_blocks(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    width = tensor.size // tensor.shape[0]
    return [section(tensor, sum(sizes[:index]) * width, (rows, *tensor.shape[1:])) for index, rows in enumerate(sizes)]


def _rows_of_layers(name: str, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The name and number of rows of each layer in a fused one. The layer that they feed shows their sizes."""
    rows = tensors[name].shape[0]
    found = _FUSED_LAYER.fullmatch(name)
    if not found:
        return {}
    module, fused, leaf = found.groups()
    following = tensors.get(f"{module}{'o_proj' if fused == 'qkv_proj' else 'down_proj'}.weight")
    if following is None or len(following.shape) != 2:
        return {}
    first = following.shape[1]
    sizes = (first, (rows - first) // 2, (rows - first) // 2) if fused == "qkv_proj" else (first, first)
    if sum(sizes) != rows or min(sizes) < 1:
        return {}
    return {f"{module}{layer}.{leaf}": size for layer, size in zip(_layers_in(fused), sizes, strict=True)}


def _layers_in(fused: str) -> tuple[str, ...]:
    return _QKV if fused == "qkv_proj" else _GATE_UP


def _split_experts(name: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    found = _EXPERTS.fullmatch(name)
    if not found or not tensors[name].size:
        return None
    experts = _Experts(found[1], found[2])
    pair = next((each for each in _GATE_UP_AND_DOWN if experts.layer in each), _GATE_UP_AND_DOWN[0])
    gate_up, down = (tensors.get(f"{experts.module}{layer}{found[3] or ''}") for layer in pair)
    is_transposed = _stored_transposed(gate_up, down)
    # gpt-oss, the mixture with biases, interleaves gate and up. No file stores those apart.
    has_halves = experts.layer == pair[0] and is_transposed is not None and f"{name}_bias" not in tensors
    if experts.name(0, "gate_proj" if has_halves else None) in tensors:
        return None

    def weight(index: int, matrix: Tensor, layer: str | None = None) -> Weight:
        return Weight(experts.name(index, layer), matrix, Role.MATRIX, stored_as=name, transposed=bool(is_transposed))

    def expert(index: int, matrix: Tensor) -> Tensor:
        if not has_halves:
            return weight(index, matrix)
        half = matrix.shape[1 if is_transposed else 0] // 2
        halves = (
            [columns(matrix, slice(0, half)), columns(matrix, slice(half, 2 * half))]
            if is_transposed
            else _row_blocks(matrix, [half, half])
        )
        parts = [weight(index, part, layer) for layer, part in zip(_GATE_UP, halves, strict=True)]
        return side_by_side(parts) if is_transposed else concatenated(parts)

    return stacked([expert(index, matrix) for index, matrix in enumerate(unstacked(tensors[name]))])


def _stored_transposed(gate_up: Tensor | None, down: Tensor | None) -> bool | None:
    """Whether a mixture's matrices are (inputs, outputs). None if it lacks the pair whose shapes tell."""
    if gate_up is None or down is None or len(gate_up.shape) != 3 or len(down.shape) != 3:
        return None
    _, first, second = down.shape
    return {(2 * second, first): False, (second, 2 * first): True}.get((gate_up.shape[1], gate_up.shape[2]))


def fused_views(weights: Mapping[str, Weight]) -> dict[str, Tensor]:
    """The fused tensors that separately stored weights would make, under the names that they would have."""
    views: dict[str, Tensor] = dict(weights)
    for name, layers in _fusable_layers(weights):
        parts = [weights[layer] for layer in layers]
        if all(part.shape and part.shape[1:] == parts[0].shape[1:] for part in parts):
            views[name] = concatenated(parts)
    for found in filter(None, map(_FIRST_EXPERT.fullmatch, list(views))):
        experts, matrices = _Experts(found[1], found[2]), list[Tensor]()
        while experts.name(len(matrices)) in views:
            matrices.append(views[experts.name(len(matrices))])
        if len({matrix.shape for matrix in matrices}) == 1:
            views[experts.module + experts.layer] = stacked(matrices)
    return {name: view for name, view in views.items() if name not in weights}


def _fusable_layers(weights: Mapping[str, Weight]) -> Iterator[tuple[str, list[str]]]:
    for name, weight in weights.items():
        fused, layers = grounding_dino.packed_names(name)
        if found := _FIRST_OF_LAYERS.fullmatch(name):
            module, first, leaf = found.groups()
            kind = "qkv_proj" if first == "q_proj" else "gate_up_proj"
            fused, layers = f"{module}{kind}.{leaf}", [f"{module}{layer}.{leaf}" for layer in _layers_in(kind)]
        if layers and not weight.is_part and fused not in weights and all(layer in weights for layer in layers):
            yield fused, layers
