"""Tensors that only seem new."""

import pytest
import torch

import weightsurgery as ws
from tests.builders import assert_same, nudged, weights


def test_a_renamed_constant_is_not_taken_for_a_new_tensor():
    source = weights() | {"norm.gamma": torch.ones(16)}
    with pytest.raises(ws.SurgeryError, match=r"seems to be norm\.gamma"):
        ws.extract(base=source, tuned=nudged(weights() | {"norm.weight": torch.ones(16)}, 1))


@pytest.mark.parametrize(
    ("name", "disguise"),
    [
        ("blocks.0.ffn.dense.weight", lambda weight: weight),
        ("layers.0.mlp.kernel", lambda weight: weight.T.contiguous()),
        ("layers.0.pointwise.weight", lambda weight: weight[..., None]),
    ],
    ids=["renamed", "transposed", "reshaped"],
)
def test_a_tensor_that_only_seems_new_is_refused(name, disguise):
    source = weights() | weights(3, {"layers.0.mlp.weight": (48, 32)})
    tuned = nudged(source, 1)
    tuned[name] = disguise(tuned.pop("layers.0.mlp.weight"))
    with pytest.raises(ws.SurgeryError, match=rf"{name}.*layers\.0\.mlp\.weight"):
        ws.analogy(source=source, target=nudged(source, 2), tuned=tuned)


def test_a_new_head_in_the_shape_of_a_dropped_one_is_new():
    source = weights() | weights(3, {"pooler.weight": (32, 32)})
    head = weights(4, {"projection.weight": (32, 32)})
    tuned = nudged(weights(), 1) | head
    assert_same(ws.analogy(source=source, target=source, tuned=tuned).state_dict, source | tuned, 1e-6)
