"""How a run reports, or refuses, the error of rounding."""

import pytest
import torch

import weightsurgery as ws
from tests.builders import nudged, weights

SOURCE = {"fc.weight": (1 + weights()["tall.weight"].abs() % 1).bfloat16(), "norm.weight": torch.ones(12).bfloat16()}
WIDE = {name: tensor.float() for name, tensor in SOURCE.items()}


def error_of(tuned, **options):
    summary = ws.analogy(source=SOURCE, target=SOURCE, tuned=tuned, **options)
    error = torch.cat([(summary.state_dict[name].float() - tuned[name]).flatten() for name in WIDE]).norm()
    return summary, float(error / torch.cat([(tuned[name] - WIDE[name]).flatten() for name in WIDE]).norm())


def test_the_error_is_a_share_of_the_norm():
    summary, error = error_of(nudged(WIDE, 1, 0.008))
    assert 0.2 < error < 0.5
    assert summary.as_json()["rounding_error"] == pytest.approx(error, rel=1e-3)
    assert summary.as_json()["lost_to_rounding"] == pytest.approx(error**2, rel=1e-3)


def test_an_error_above_half_the_norm_stops_the_run():
    tuned = nudged(WIDE, 1, 0.0036)
    assert 0.5 < error_of(tuned, lossy=True)[1] < 0.7
    with pytest.raises(ws.SurgeryError, match="--dtype float32"):
        error_of(tuned)


def test_a_tensor_that_loses_its_update_is_named():
    summary, _ = error_of(nudged(nudged(WIDE, 1, 0.1, only=["fc.weight"]), 2, 0.0003))
    assert len(summary.notes) == 1 and "norm.weight" in summary.notes[0] and "fc.weight" not in summary.notes[0]
