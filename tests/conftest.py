import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from weightsurgery.cli import ws

pytest.register_assert_rewrite("tests.builders")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Runs `ws` in this process. A command line that succeeds returns its result; `fails=` returns the message."""

    def run(line, *more, fails=False):
        result = CliRunner().invoke(ws, [*line.split(), *map(str, more)], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result.stderr if fails else result

    return run
