"""Tied weights, which one input stores once and another twice or under another name."""

import re
from collections.abc import Collection

import numpy as np

from weightsurgery.checkpoint.compare import RELATED, direction, same_values
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.tensor import Tensor, is_matrix
from weightsurgery.checkpoint.views import Rows, row_count

_TOKEN_TABLE = re.compile(
    r"(^|\.)(embed_tokens|(word|tok|token)_emb\w*|wte|shared|embed(_in|_out|dings?)?|lm_head(\.decoder)?|head|proj_out"
    r"|vocab_projector|predictions(\.decoder)?|output_projection)\.(weight|bias)$|^output\.weight$|final_logits_bias$"
)
_OUTPUT_HEAD = re.compile(r"(lm_head(\.decoder)?|vocab_projector|predictions\.decoder|proj_out)\.weight$")


def text_setting(config: Document, key: str) -> object:
    """A setting of the language model, which multimodal configs nest."""
    nested = config.get("text_config")
    return config.get(key, nested.get(key) if isinstance(nested, dict) else None)


def is_token_table(name: str, tensor: Tensor, config: Document) -> bool:
    """Whether a tensor has one row per token. In a small model, a layer may have that many rows by chance."""
    size, rows = text_setting(config, "vocab_size"), row_count(tensor.shape)
    if size is None:
        return bool(_TOKEN_TABLE.search(name))
    distinctive = rows > 8192 and sum(value == size for value in config.values()) <= 1
    return rows == size and (distinctive or bool(_TOKEN_TABLE.search(name)))


def ties_embeddings(config: Document) -> bool:
    return bool(config) and text_setting(config, "tie_word_embeddings") is not False


def _embeddings(checkpoint: Checkpoint, like: Tensor) -> list[str]:
    return [
        name
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 2 and tensor.shape[1:] == like.shape[1:] and is_matrix(tensor.shape)
        if is_token_table(name, tensor, checkpoint.config)
    ]


def twins(checkpoint: Checkpoint, name: str) -> list[str]:
    """The other stored names of one tied tensor.

    Equal bytes alone prove nothing, since fresh layers are often clones: file, memory or config must say so.
    """
    tensor, root = checkpoint.tensors[name], checkpoint.aliases.get(name, name)
    found = {root, *(alias for alias, kept in checkpoint.aliases.items() if kept == root)}
    if ties_embeddings(checkpoint.config) and is_token_table(name, tensor, checkpoint.config):
        found |= {other for other in _embeddings(checkpoint, tensor) if same_values(checkpoint.tensors[other], tensor)}
    return sorted(other for other in found - {name} if other in checkpoint.tensors)


def stand_in(name: str, owner: Checkpoint, other: Checkpoint, pairs: dict[str, str]) -> str | None:
    """The tensor of `other` that is tied to one which only `owner` stores under `name`.

    `pairs` gives `other`'s name for each of `owner`'s that was matched.
    """
    tensor = owner.tensors[name]
    if name in other.aliases:
        return other.aliases[name]
    if len(tensor.shape) == 2 and is_matrix(tensor.shape) and is_token_table(name, tensor, owner.config):
        table = _only_embedding(other, tensor)
        if table and (ties_embeddings(other.config) or not other.config):
            known_head = bool(other.config) and bool(_OUTPUT_HEAD.search(name))
            if _same_table(tensor, other.tensors[table], trust=known_head):
                return table
    if text_setting(other.config, "tie_word_embeddings") is False and is_token_table(name, tensor, owner.config):
        return None
    return next(
        (pairs[twin] for twin in _equal_to(owner, name, pairs) if _could_be_tied(name, twin, owner, other)), None
    )


def _only_embedding(checkpoint: Checkpoint, like: Tensor) -> str | None:
    first, *rest = _embeddings(checkpoint, like) or [""]
    alone = all(same_values(checkpoint.tensors[first], checkpoint.tensors[other]) for other in rest)
    return first if alone else None


def _same_table(first: Tensor, second: Tensor, *, trust: bool) -> bool:
    """Whether two tables are one embedding, give or take added tokens: on trust, or by their values."""
    fewer, more = sorted((first.shape[0], second.shape[0]))
    rows = np.arange(fewer)
    return 2 * fewer > more and (
        trust or float(direction(Rows((first, rows))) @ direction(Rows((second, rows)))) > RELATED
    )


def _equal_to(checkpoint: Checkpoint, name: str, among: Collection[str]) -> list[str]:
    tensor = checkpoint.tensors[name]
    candidates = [other for other in among if checkpoint.tensors[other].shape == tensor.shape]
    if not candidates or tensor.size < 2:
        return []
    equal = [other for other in candidates if same_values(checkpoint.tensors[other], tensor)]
    constant = bool(equal) and np.isnan(direction(tensor, centred=True)).any()
    return [other for other in equal if not constant or other in twins(checkpoint, name)]


def _could_be_tied(name: str, twin: str, owner: Checkpoint, other: Checkpoint) -> bool:
    """Equal bytes in `owner`, stored once in `other`, is a tie unless the names show a copy: an EMA, a cloned block."""
    if twin in twins(owner, name):
        return True
    cloned = re.sub(r"\d+", "", name) == re.sub(r"\d+", "", twin) or name.endswith(twin) or twin.endswith(name)
    return not cloned and 2 * len(other.tensors) >= len(owner.tensors) - 1
