"""A residual knows the source that it was made from."""

import pytest

import weightsurgery as ws
from tests.builders import nudged, weights


@pytest.mark.parametrize("kind", ["svft", "dense", "lora"])
def test_a_residual_of_another_source_is_refused_by_layer(kind):
    source = weights()
    residual = ws.extract(base=source, tuned=nudged(source, 2), kind=kind, lossy=True).residual
    with pytest.raises(ws.SurgeryError, match=r"^wide\.weight .* another source"):
        ws.teleport(residual, source=nudged(source, 3, 0.01, only=["wide.weight"]), target=source)
