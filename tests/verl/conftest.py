import pytest

from tests.support.projects import REPOSITORY


@pytest.fixture(scope="session")
def verl_python():
    python = REPOSITORY / ".venv-verl/bin/python"
    assert python.exists(), "run `make env-verl`"
    return python
