"""The gate's masks and targets against the paper's equations."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from trainers.samo.gate import gate_targets, masks_from
from weightsurgery.model.families.samo import Units


@given(st.integers(2, 4), st.floats(-0.5, 0.9), st.integers(0, 99))
def test_masks_are_equation_2_and_partition_the_image(count, margin, seed):
    p = torch.rand(2, count, 9, 7, generator=torch.Generator().manual_seed(seed))
    expected = torch.zeros_like(p)
    for i in reversed(range(count)):
        expected[:, i] = (p[:, i : i + 1] - p[:, :i] > margin).prod(1) * (1 - expected[:, i + 1 :].sum(1))
    masks = masks_from(p, margin)
    assert torch.equal(masks.float(), expected) and (masks.sum(1) == 1).all()


def test_gate_targets_give_overlaps_to_the_earliest_interval():
    boxes = torch.tensor([[0.0, 0, 32, 16], [0, 0, 48, 16], [0, 0, 64, 16], [67, 3, 70, 6], [80, 0, 96, 16]])
    targets = gate_targets(boxes, torch.tensor([0.99, 0.6, 0.2, 0.95, 0.001]), Units.usual(3).intervals, (1, 6))
    assert targets[:, 0].int().tolist() == [[1, 1, 0, 0, 1, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0]]
