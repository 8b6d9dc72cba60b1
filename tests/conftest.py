import os
from pathlib import Path

import pytest

os.environ.update(
    DO_NOT_TRACK="1",
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    # One thread: tiny models gain nothing from more, and sums then have one order everywhere.
    OMP_NUM_THREADS="1",
)
os.environ.pop("MLFLOW_TRACKING_URI", None)

SLOWEST_FILES = ("test_dvc.py", "test_train.py", "test_real_model.py", "test_learning.py")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that the workers end together."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from an architecture's name to the folder of a tiny random model."""
    from tests.support.models import save_tiny_model

    folder = tmp_path_factory.mktemp("models")

    def get(architecture="llama"):
        if not (folder / architecture).exists():
            save_tiny_model(architecture, folder / architecture)
        return folder / architecture

    return get


@pytest.fixture
def project(tmp_path, tiny_model):
    from tests.support.projects import ProbeProject

    with ProbeProject(tmp_path / "project", tiny_model()) as made:
        yield made


@pytest.fixture(scope="session")
def test_data():
    if not (folder := os.environ.get("ETUDE_TEST_DATA")):
        pytest.skip("ETUDE_TEST_DATA does not name a folder of public data sets")
    return Path(folder)
