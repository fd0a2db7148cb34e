"""Which tensors are weights, and which are buffers."""

import copy

import torch
from torch.nn.utils import prune

import weightsurgery as ws
from tests.builders import assert_same, both_ways, load, move, nudged, save_folder, summed, weights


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


class Gated(torch.nn.Module):
    """A pruned layer behind a learnt gate, with a causal mask that is neither."""

    def __init__(self):
        super().__init__()
        self.fc, self.channel_mask = prune.identity(torch.nn.Linear(8, 8), "weight"), torch.nn.Parameter(torch.randn(8))
        self.register_buffer("causal_mask", torch.ones(8, 8).tril())


@both_ways
def test_learnt_and_pruning_masks_move_and_a_causal_one_stays(way):
    torch.manual_seed(0)
    model = Gated()
    source = copy.deepcopy(model.state_dict())
    prune.l1_unstructured(model.fc, "weight", 0.5)
    tuned = nudged(model.state_dict(), 2, only=["fc.weight_orig", "channel_mask"])
    target = nudged(source, 1, only=["fc.weight_orig", "channel_mask"])
    save_folder("src", source), save_folder("tgt", target)
    save_folder("tuned", tuned | {"causal_mask": torch.ones(12, 12).tril()})  # It was trained on longer texts.
    move(way)
    assert tuned["fc.weight_mask"].sum() == 32
    assert_same(load("out"), summed(source, target, tuned), 1e-6)


def test_a_teleport_leaves_a_pruning_mask_of_zeros_and_ones():
    source = weights(shapes={"fc.weight_orig": (24, 8)}) | {"fc.weight_mask": torch.ones(24, 8)}
    mask = (source["fc.weight_orig"].abs() > 0.5).float()
    target = nudged(source, 1, only=["fc.weight_orig"])
    found = ws.teleport(source=source, target=target, tuned=source | {"fc.weight_mask": mask}).state_dict
    assert_same(found, target | {"fc.weight_mask": mask})


def with_complex_weights(seed):
    state = nudged(weights() | weights(shapes={"spectral.weight": (6, 4, 3, 2)}), seed)
    return state | {"spectral.weight": torch.view_as_complex(state["spectral.weight"])}


@both_ways
def test_complex_weights_move(way):
    states = [with_complex_weights(seed) for seed in range(1, 4)]
    for folder, state in zip(("src", "tgt", "tuned"), states, strict=True):
        save_folder(folder, state)
    move(way)
    assert_same(load("out"), summed(*states), 1e-6)


def test_complex_weights_in_memory_merge_and_scale():
    source, target, tuned = (with_complex_weights(seed) for seed in range(1, 4))
    mean = {name: (source[name] + tuned[name]) / 2 for name in source}
    assert_same(ws.merge([source, tuned], method="linear").state_dict, mean, 1e-6)
    assert_same(
        ws.analogy(source=source, target=target, tuned=tuned, scale=0.5).state_dict, summed(source, target, mean), 1e-6
    )
    assert_same(ws.teleport(source=source, target=source, tuned=tuned).state_dict, tuned, 1e-6)
