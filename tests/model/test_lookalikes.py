"""Tensors that only seem new."""

import pytest
import torch

import weightsurgery as ws
from tests.builders import nudged, weights


def test_a_renamed_constant_is_not_taken_for_a_new_tensor():
    source = weights() | {"norm.gamma": torch.ones(16)}
    with pytest.raises(ws.SurgeryError, match=r"seems to be norm\.gamma"):
        ws.extract(base=source, tuned=nudged(weights() | {"norm.weight": torch.ones(16)}, 1))
