"""Shrinks the default config of an architecture to that of a toy, going by the names of its settings."""

import copy
import dataclasses
import re
from typing import Any

import transformers

from benchmarks.architectures.special_cases import AFTER_SHRINKING, BEFORE_SHRINKING

Settings = dict[str, Any]

# More than ten, so that a tool which sorts expert 10 before expert 2 fails.
EXPERTS = 12
# Odd, unlike every width, so that an embedding's rows cannot be taken for another axis.
SMALLEST_VOCABULARY = 211
LARGEST_TOKEN = 200
MOST_LAYERS = 4
_LIMITS = {"expert choices": 2, "key-value heads": 2, "heads": 4, "head width": 16, "positions": 256, "codebook": 128}

_NOT_A_SIZE = re.compile(
    r"patch_sizes?$|(?<!_per_)image_size|img_size|kernel|stride|window|chunk|crop|pool_s|grid_size|frame_size|tubelet"
    r"|mel_|^feature_size|^num_channels|^type_vocab|divisible|^block_size|merge_size|^context_size|^in_channels"
)
_VOCABULARY = re.compile(r"vocab_size|vocab$|(bpe|wordpiece)_labels")
_TOKEN = re.compile(r"_ids?$|token_index$|token_offset$|vocab_offset$|suppress_tokens$")
_EXPERTS = re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$|^zero_expert_num$")
_EXPERT_CHOICES = re.compile(r"experts_per_tok|^moe_(k|top_?k)$|^top_k_experts$|^n_group$|^topk_group$")
_KEY_VALUE_HEADS = re.compile(r"(key_value|kv|key)_heads|query_groups|^(mamba_)?n_groups$")
_HEADS = re.compile(r"(^|_)heads(_per_\w+)?$|(^|_)(n|num)_head$")
_HEAD_WIDTH = re.compile(r"head_?dim$|dim_head$|d_head$|^d_kv$|^kv_channels$|attention_head_size$|^rotary_dim$")
_DEPTH = re.compile(r"(^|_)layers?$|^depth$|^num_blocks$|^num_layers_per_stack$|attends_per_block$")
_NOT_A_DEPTH = re.compile(r"feature_layer|feat_extract|select_layer|dense|shared|nextn|mtp|every|window|accept")
_STAGE_DEPTHS = re.compile(r"depths$|^depth$|num_blocks|blocks_per_stage|num_block_repeats|numb_of_layers")
_LEADING_DENSE_LAYERS = re.compile(r"first_k_dense|(num|n)_dense_layers|moe_layer_start")
_LAYER_PERIOD = re.compile(r"layer_period$|_interval$|layer_freq$|layer_step$|every_n")
_LAYER_POSITIONS = re.compile(r"(layers?|blocks|indexes|indices|idxs|layer_ids|hook_ids|layer_(end_)?index(_end)?)$")
_WIDTH = re.compile(
    r"sizes?(_|$)|(^|_)dims?(_|$)|dimension|channels?(_|$)|width$|(^|_)d_(model|ff|inner|latents|ssm|state)$"
    r"|^n_(embd|inner)$|^dff$|rank$|_units$|num_filters|_features$|^num_embed"
)
_CODEBOOK = re.compile(r"^codebook_size$")
_POSITIONS = re.compile(r"max_.*position|^n_positions$|^max_seq_len$|num_hash_buckets|^num_position_embeddings$")


@dataclasses.dataclass(frozen=True)
class Ranked:
    """Spaces the widths evenly in their order: equal ones stay equal, and rectangular layers stay rectangular."""

    first: int
    step: int

    def table(self, widths: list[int]) -> dict[int, int]:
        large = [width for width in widths if width > self.first]
        return {width: min(width, self.first + self.step * rank) for rank, width in enumerate(large)}


@dataclasses.dataclass(frozen=True)
class Divided:
    """Divides the widths by one number, which keeps their sums and ratios."""

    divisor: int

    def table(self, widths: list[int]) -> dict[int, int]:
        return {width: width // self.divisor for width in widths if width >= 32}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One way to shrink a config."""

    widths: Ranked | Divided
    cut_depth: bool


# In the order to try them. The later ones keep more of the relations between sizes that an architecture may need.
RECIPES = [
    Recipe(widths, cut_depth)
    for cut_depth in (True, False)
    for widths in (Ranked(48, 16), Ranked(32, 32), Divided(32), Divided(16), Divided(8), Divided(4), Divided(2))
]


def toy_config(model_type: str, recipe: Recipe) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    default = _as_settings(config_class(**copy.deepcopy(BEFORE_SHRINKING.get(model_type, {}))))
    tables = {
        "width": recipe.widths.table(_values(default, "width")),
        "vocabulary": {
            size: SMALLEST_VOCABULARY + 2 * rank for rank, size in enumerate(_values(default, "vocabulary"))
        },
        "token": {
            token: LARGEST_TOKEN - rank
            for rank, token in enumerate(reversed(_values(default, "token")))
            if token > LARGEST_TOKEN
        },
    }
    return config_class(**_shrunk(default, tables, recipe.cut_depth))


def _as_settings(config: Any) -> Settings:
    """A config as nested dicts, without the attributes that its class derives from others."""
    declared = {field.name for field in dataclasses.fields(config)} | set(config.attribute_map.values())
    declared |= {"model_type", "per_layer_config", "out_indices"}
    settings = {key: value for key, value in config.to_dict().items() if key in declared}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig) and key in settings:
            settings[key] = _as_settings(value)
    return settings


def _kind(key: str) -> str | None:
    """What a setting measures, if it is something to shrink."""
    kinds = {
        None: _NOT_A_SIZE,
        "vocabulary": _VOCABULARY,
        "token": _TOKEN,
        "experts": _EXPERTS,
        "expert choices": _EXPERT_CHOICES,
        "key-value heads": _KEY_VALUE_HEADS,
        "heads": _HEADS,
        "head width": _HEAD_WIDTH,
        "positions": _POSITIONS,
        "codebook": _CODEBOOK,
        "width": _WIDTH,
    }
    return next((kind for kind, pattern in kinds.items() if pattern.search(key)), None)


def _integers(value: Any) -> list[int]:
    if isinstance(value, list | tuple):
        return [number for item in value for number in _integers(item)]
    return [value] if type(value) is int else []


def _values(settings: Settings, kind: str) -> list[int]:
    """The distinct positive values of one kind in a config and its sub-configs, in rising order."""
    found = set()
    for key, value in settings.items():
        if isinstance(value, dict):
            found.update(_values(value, kind))
        elif _kind(str(key)) == kind:
            found.update(number for number in _integers(value) if number > 0)
    return sorted(found)


def _shrunk(settings: Settings, tables: dict[str, dict[int, int]], cut_depth: bool) -> Settings:
    """One config with small sizes. `tables` gives the new value of each width, vocabulary size and token id."""

    def shrink(key: str, value: Any) -> Any:
        kind = _kind(key)
        if isinstance(value, dict):
            return _shrunk(value, tables, cut_depth)
        if isinstance(value, list | tuple):
            return type(value)(shrink(key, item) for item in value)
        if type(value) is not int or kind is None:
            return value
        if kind == "experts":
            return EXPERTS if value > 1 else value
        if kind in _LIMITS:
            return min(value, _LIMITS[kind])
        return tables[kind].get(value, value)

    small = {key: shrink(str(key), value) for key, value in settings.items()}
    small |= _consistent_attention(settings, small) | _consistent_mamba(small)
    if cut_depth:
        small = _shallow(small)
    return small | copy.deepcopy(AFTER_SHRINKING.get(settings.get("model_type", ""), {}))


def _consistent_attention(large: Settings, small: Settings) -> Settings:
    """The changes that restore the relations between the attention's sizes, and fill in those left unset."""
    heads, width = large.get("num_attention_heads"), large.get("hidden_size")
    if type(heads) is not int or type(width) is not int:
        return {}
    changes = {}
    if "num_key_value_heads" in large and large["num_key_value_heads"] in (heads, None):
        changes["num_key_value_heads"] = small["num_attention_heads"]
    heads_fill_the_width = "head_dim" in large and large["head_dim"] in (width / heads, None)
    if heads_fill_the_width and "qk_rope_head_dim" not in large:
        changes["head_dim"] = small["hidden_size"] // small["num_attention_heads"]
    rope = small.get("rope_parameters") or {}
    if len(rope.get("mrope_section") or ()) == 3:
        head_width = small.get("qk_rope_head_dim") or (small | changes).get("head_dim") or 0
        pairs = int(head_width * rope.get("partial_rotary_factor", 1)) // 2
        changes["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    return changes


def _consistent_mamba(small: Settings) -> Settings:
    """The change that makes the heads of a hybrid's state-space layers fill their width."""
    if not {"mamba_d_head", "mamba_n_heads", "mamba_expand"} <= small.keys():
        return {}
    width = small.get("mamba_d_ssm") or small["mamba_expand"] * small["hidden_size"]
    return {"mamba_d_head": width // small["mamba_n_heads"]}


def _shallow(settings: Settings) -> Settings:
    """One config with few layers, among them one of each type: dense and mixture, full and linear attention."""
    depths = {
        key: value
        for key, value in settings.items()
        if type(value) is int and _DEPTH.search(str(key)) and not _NOT_A_DEPTH.search(key) and value > 2
    }
    has_stages = isinstance(settings.get("depths"), list | tuple)
    if has_stages:
        # In these, a number of layers is the number of stages.
        depths = {}
    kept = {depth: _layers_to_keep(settings, depth) for depth in depths.values()}
    fewest = min(map(len, kept.values()), default=None)

    def cut(key: str, value: Any) -> Any:
        is_list = isinstance(value, list | tuple)
        numbers = _integers(value)
        if key == "num_kv_shared_layers":
            return 0
        if key in depths:
            return len(kept[value])
        if is_list and _STAGE_DEPTHS.search(key) and len(numbers) == len(value):
            return type(value)(min(number, 2) for number in value)
        if fewest is None:
            return value
        if _is_per_layer(key, value) and len(value) in kept:
            return type(value)(value[index] for index in kept[len(value)])
        if key == "per_layer_config" and value:
            old = {int(index): changes for index, changes in value.items()}
            return {new: old[index] for new, index in enumerate(kept[max(kept)]) if index in old}
        if type(value) is int and (_LEADING_DENSE_LAYERS.search(key) or key.endswith("layer_offset")):
            return min(value, 1)
        if type(value) is int and _LAYER_PERIOD.search(key):
            return min(value, 2)
        if is_list and _LAYER_POSITIONS.search(key) and len(numbers) == len(value):
            return type(value)(sorted({min(number, fewest - 1) for number in value}))
        return value

    return {key: cut(str(key), value) for key, value in settings.items()}


def _is_per_layer(key: str, value: Any) -> bool:
    """Whether a setting could have one entry for each layer, as opposed to listing some layers by number."""
    if not isinstance(value, list | tuple):
        return False
    lists_layer_numbers = bool(_LAYER_POSITIONS.search(key)) and len(set(_integers(value))) == len(value)
    return not lists_layer_numbers


def _layers_to_keep(settings: Settings, depth: int) -> list[int]:
    """The first layer of each type, and at least two."""
    columns = [value for key, value in settings.items() if _is_per_layer(str(key), value) and len(value) == depth]
    first_of_type: dict[str, int] = {}
    for index in range(depth):
        first_of_type.setdefault(repr([column[index] for column in columns]), index)
    kept = list(first_of_type.values())[:MOST_LAYERS]
    return kept if len(kept) > 1 else [0, 1]
