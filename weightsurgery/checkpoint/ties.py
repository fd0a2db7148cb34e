"""Tied weights, which one input stores once and another twice or under another name."""

import re
from collections.abc import Mapping

import numpy as np

from weightsurgery.checkpoint.compare import RELATED, direction, same_values
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.tensor import Shape, Tensor, is_matrix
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


class StandIns:
    """Finds the tensor of `other` that is tied to one which only `owner` stores under some name.

    `pairs` gives `other`'s name for each of `owner`'s that was matched.
    """

    def __init__(self, owner: Checkpoint, other: Checkpoint, pairs: Mapping[str, str]) -> None:
        self._owner, self._other, self._pairs = owner, other, pairs
        self._by_kind: dict[tuple[Shape, str], list[str]] = {}
        for name in pairs:
            self._by_kind.setdefault((owner.tensors[name].shape, owner.tensors[name].dtype), []).append(name)
        self._by_start: dict[tuple[Shape, str], dict[bytes, list[str]]] = {}

    def of(self, name: str) -> str | None:
        owner, other, tensor = self._owner, self._other, self._owner.tensors[name]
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
        equal = (twin for twin in self._candidates(name) if same_values(owner.tensors[twin], tensor))
        return next((self._pairs[twin] for twin in equal if _could_be_tied(name, twin, owner, other)), None)

    def _candidates(self, name: str) -> list[str]:
        """The matched tensors that start with the same values. Of a constant tensor, only its known twins."""
        tensors, tensor = self._owner.tensors, self._owner.tensors[name]
        kind, count = (tensor.shape, tensor.dtype), min(tensor.size, 64)
        if kind not in self._by_kind or count < 2:
            return []
        if kind not in self._by_start:
            self._by_start[kind] = {}
            for each in self._by_kind[kind]:
                self._by_start[kind].setdefault(tensors[each].raw(0, count).tobytes(), []).append(each)
        found = self._by_start[kind].get(tensor.raw(0, count).tobytes(), [])
        if found and np.isnan(direction(tensor, centred=True)).any():
            return [twin for twin in twins(self._owner, name) if twin in self._pairs]
        return found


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


def _could_be_tied(name: str, twin: str, owner: Checkpoint, other: Checkpoint) -> bool:
    """Equal bytes in `owner`, stored once in `other`, is a tie unless the names show a copy: an EMA, a cloned block."""
    if twin in twins(owner, name):
        return True
    cloned = re.sub(r"\d+", "", name) == re.sub(r"\d+", "", twin) or name.endswith(twin) or twin.endswith(name)
    return not cloned and 2 * len(other.tensors) >= len(owner.tensors) - 1
