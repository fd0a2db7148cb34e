"""The cache of a frozen stem's features."""

from tests.builders import assert_same, load
from trainers.abra.experts import train_domain
from trainers.detectors.grounding_dino import GroundingDino


def test_frozen_parts_run_once_and_caching_changes_nothing(made, monkeypatch):
    calls, stem = [], GroundingDino.stem
    monkeypatch.setattr(GroundingDino, "stem", lambda *given: calls.append(1) or stem(*given))
    for out in ("first", "second"):
        train_domain(made["grounding-dino"], data=made["data"], out=out, epochs=2, cache="features")
    assert len(calls) == 12
    assert_same(load("first"), load("second"))
