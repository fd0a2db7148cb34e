import pytest

from tests.released.inputs import write_inputs


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A folder with every model and adapter. Tests only read it."""
    folder = tmp_path_factory.mktemp("released-inputs")
    write_inputs(folder)
    return folder
