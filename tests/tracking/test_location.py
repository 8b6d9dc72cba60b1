import mlflow
import pytest

from etude.config.settings import TrackingSettings
from etude.tracking.connection import sqlite_file, tracking_uri


@pytest.mark.parametrize("name", ["100%41", "why?"])
def test_the_database_is_in_the_project_whatever_its_folder_is_called(tmp_path, name):
    (root := tmp_path / name).mkdir()
    uri = tracking_uri(TrackingSettings(), root)
    mlflow.MlflowClient(uri).create_experiment("first")
    assert list(tmp_path.rglob("*.db")) == [sqlite_file(uri)] == [root / "mlflow.db"]


def test_a_relative_database_starts_at_the_project(tmp_path):
    uri = tracking_uri(TrackingSettings(uri="sqlite:///logs/a.db?timeout=9"), tmp_path)
    assert uri == f"sqlite:///{tmp_path}/logs/a.db?timeout=9"
