"""Each job gives the tensors, side files and counts that the release gave."""

import json

import pytest

from tests.released.jobs import JOBS
from tests.released.results import RECORD, differences, run_job

RECORDED = json.loads(RECORD.read_text())


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_its_recorded_result(name, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    found = differences(run_job(JOBS[name], tmp_path), RECORDED[name], JOBS[name].tolerance)
    if found:
        pytest.fail("\n".join([f"The job {name} differs from the record:", *found]), pytrace=False)


@pytest.mark.parametrize(
    ("name", "other"),
    [("teleport", "teleport-project"), ("teleport", "paramdelta-spectral"), ("extract-rank", "extract-svft")],
)
def test_the_tolerance_tells_similar_methods_apart(name, other):
    found = differences(RECORDED[other], RECORDED[name], JOBS[name].tolerance)
    assert any(line.startswith("tensor blocks.0.up.weight") for line in found)
