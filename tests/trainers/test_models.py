"""Configs as transformers reads them."""

import math
from pathlib import Path

import transformers

import weightsurgery as ws
from tests.trainers.refine.builders import tiny
from trainers.models import configuration


def test_special_floats_are_decoded():
    tiny("mamba2", "model", num_heads=4, head_dim=8, n_groups=1, state_size=4)
    assert "__float__" in Path("model/config.json").read_text()
    config = configuration(ws.open_model("model"), transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    assert config.time_step_limit == transformers.AutoConfig.from_pretrained("model").time_step_limit
    assert config.time_step_limit[1] == math.inf
