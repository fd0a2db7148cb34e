"""A checkpoint's SVD as a file."""

import numpy as np
import pytest

import weightsurgery as ws
from tests.builders import SHAPES, load, papers, save, weights


def test_decompose(cli):
    source = weights()
    save("model.safetensors", source)
    cli("decompose model.safetensors --rank 10 --exclude square.*")
    parts = load("model.svd.safetensors")
    assert {name.rpartition(".")[0] for name in parts} == SHAPES.keys() - {"square.weight"}
    for name in ("tall.weight", "conv.weight"):
        for part, expected in zip("USV", papers.signed_svd(papers.matrix(source[name])), strict=True):
            np.testing.assert_allclose(parts[f"{name}.{part}"], expected[..., :10], atol=1e-5)


@pytest.mark.parametrize(
    "option", [{"emit": "peft"}, {"energy": 0.9}, {"copy": "tall.*"}, {"allow_unrelated": True}], ids=str
)
def test_options_that_it_does_not_honour_are_refused(option):
    (name,) = option
    with pytest.raises(ws.SurgeryError, match=f"no option '{name}'"):
        ws.decompose(weights(), **option)
