"""Which tensors are weights, and which are buffers."""

import torch

import weightsurgery as ws
from tests.builders import assert_same


def test_buffers_keep_the_targets_bytes_and_variances_move_by_ratio():
    def buffers(step, variance):
        masks = {"attn.bias": torch.full((1, 1, 2, 2), float(step)), "causal_mask": torch.tensor([step, -torch.inf])}
        return masks | {
            "steps": torch.tensor(step),
            "on": torch.tensor([step > 1]),
            "bn.running_var": torch.tensor(variance),
        }

    source, target, tuned = buffers(1, [4.0, 0, 2]), buffers(2, [1.0, 1, 3]), buffers(7, [1.0, 0.5, 2])
    for finetune in ({"tuned": tuned}, {"residual": ws.extract(base=source, tuned=tuned).residual}):
        result = ws.teleport(source=source, target=target, **finetune).state_dict
        assert_same(result, target | {"bn.running_var": torch.tensor([0.25, 1.5, 3])})
