"""Greedy completions of a batch of prompts, with the probabilities at each token."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from weightsurgery import SurgeryError

_TOP_K = 32


class Completion(NamedTuple):
    tokens: list[int]
    top_tokens: Tensor
    """For each token, the likeliest candidates; (tokens, k)."""
    top_probs: Tensor
    """Their probabilities."""


def complete(
    model: Any, prompts: list[list[int]], max_new_tokens: int, is_finished: Callable[[list[int]], bool]
) -> list[Completion]:
    """Complete each prompt greedily. A finished one leaves the batch, where `generate` would carry it to the end."""
    ids, mask, positions = padded(prompts, model.device)
    active = list(range(len(prompts)))
    cache = transformers.DynamicCache(config=model.config)
    # transformers is renaming this argument model by model, and would swallow a wrong name.
    accepted = inspect.signature(model.forward).parameters
    keyword = next((name for name in ("cache", "past_key_values") if name in accepted), None)
    if keyword is None:
        raise SurgeryError(f"{type(model).__name__} cannot be the teacher: it does not take transformers' cache.")
    steps: list[list[tuple[Tensor, Tensor]]] = [[] for _ in prompts]
    tokens: list[list[int]] = [[] for _ in prompts]
    for _ in range(max_new_tokens):
        output = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=1, **{keyword: cache})
        logits = output.logits[:, -1].float()
        top_probs, top_tokens = logits.softmax(-1).topk(min(_TOP_K, logits.shape[-1]))
        for index, own, own_probs in zip(active, top_tokens.cpu(), top_probs.cpu(), strict=True):
            steps[index].append((own, own_probs))
            tokens[index].append(int(own[0]))
        rows = [row for row, index in enumerate(active) if not is_finished(tokens[index])]
        if not rows:
            break
        going = torch.tensor(rows, device=model.device)
        if len(rows) < len(active):
            cache.reorder_cache(going)
        active, ids, positions = [active[row] for row in rows], top_tokens[going, :1], positions[going, -1:] + 1
        mask = torch.nn.functional.pad(mask[going], (0, 1), value=1)
    stacked = [[torch.stack(part) for part in zip(*kept, strict=True)] for kept in steps]
    return [Completion(own, *candidates) for own, candidates in zip(tokens, stacked, strict=True)]


def padded(rows: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, padded on the left; their mask; and each one's position in its own row."""
    ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, "left").to(device)
    mask = (ids >= 0).long()
    return ids.clamp(min=0), mask, (mask.cumsum(1) - 1).clamp(min=0)
