"""Decides a tensor's role from its name, its shape and the model's config."""

import re

import numpy as np

from weightsurgery.documents import Document
from weightsurgery.model import labels
from weightsurgery.model.configs import text_setting
from weightsurgery.model.weight import Role
from weightsurgery.tensors.compare import sample
from weightsurgery.tensors.precision import FLOATS
from weightsurgery.tensors.rows import row_count
from weightsurgery.tensors.tensor import Tensor, is_matrix

_OUTPUT_HEADS = r"lm_head(\.decoder)?|head|proj_out|vocab_projector|predictions(\.decoder)?|output_projection|embed_out"
_EMBEDDINGS = r"embed_tokens|(word|tok|token)_emb\w*|wte|shared|embed(_in|dings?)?"
_OUTPUT_HEAD = re.compile(rf"(^|\.)({_OUTPUT_HEADS})\.(weight|bias)$|^output\.weight$|final_logits_bias$")
_EMBEDDING = re.compile(rf"(^|\.)({_EMBEDDINGS})\.(weight|bias)$")
_CLASS_HEAD = re.compile(
    r"(^|\.)(\w*(?<!pre_)classifier|score|head|fc|classification_head|class_(embed|predictor)|logits\w*)"
    r"(\.out_proj|\.\d+)?\.(weight|bias)$"
)
_DERIVED = re.compile(r"(^|[._])(masked_bias|inv_freq)$")
_BLOCK_NUMBER = re.compile(r"\.\d+\.\w+\.")
# No layer but a token table has this many rows and also as many as the vocabulary.
_SURELY_A_VOCABULARY = 8192
# Added to attention scores, this hides a position. No training arrives at it.
_HIDES = -100


class Roles:
    """The roles of one model's tensors."""

    def __init__(self, config: Document) -> None:
        self._vocabulary = text_setting(config, "vocab_size")
        self._size_is_unique = sum(value == self._vocabulary for value in config.values()) <= 1
        self._head_rows = labels.head_row_counts(config)

    def of(self, name: str, tensor: Tensor) -> Role:
        if not is_trainable(name, tensor):
            return Role.CONSTANT
        if name.endswith("running_var"):
            return Role.VARIANCE
        has_a_row_for_each_label = bool(tensor.shape) and tensor.shape[0] in self._head_rows
        if has_a_row_for_each_label and _CLASS_HEAD.search(name) and not _BLOCK_NUMBER.search(name):
            return Role.LABELLED_HEAD
        if tensor.dtype != "C64" and self._is_token_table(name, row_count(tensor.shape)):
            return Role.TOKEN_TABLE
        is_bias_of_experts = name.endswith("_bias") and "experts." in name
        if is_matrix(tensor.shape) and tensor.dtype != "C64" and not is_bias_of_experts:
            return Role.MATRIX
        return Role.VECTOR

    def _is_token_table(self, name: str, rows: int) -> bool:
        if self._vocabulary is not None and rows != self._vocabulary:
            return False
        if self._vocabulary is not None and rows > _SURELY_A_VOCABULARY and self._size_is_unique:
            return True
        return is_output_head(name) or bool(_EMBEDDING.search(name))


def is_output_head(name: str) -> bool:
    """Whether a token table of this name turns hidden states into logits."""
    return bool(_OUTPUT_HEAD.search(name))


def is_class_head(name: str) -> bool:
    """Whether a tensor of this name would have one row for each label, if its model had labels."""
    return bool(_CLASS_HEAD.search(name))


def is_trainable(name: str, tensor: Tensor) -> bool:
    if tensor.dtype not in FLOATS:
        return tensor.dtype == "C64"
    if name.endswith("mask"):
        return not _is_attention_mask(tensor)
    is_causal_bias = name.endswith(".bias") and "att" in name and len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1)
    return not is_causal_bias and not _DERIVED.search(name)


def _is_attention_mask(mask: Tensor) -> bool:
    """Such a mask is additive or triangular. Any other was learnt, or comes from pruning."""
    if not (sample(mask) > _HIDES).all():
        return True
    if len(mask.shape) < 2 or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] < 2:
        return False
    side = mask.shape[-1]
    rows = min(side, 8)
    corner = mask.values(0, rows * side).reshape(rows, side)
    lower = np.tri(rows, side)
    return np.array_equal(corner, lower) or np.array_equal(corner, 1 - lower)
