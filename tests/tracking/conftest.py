import shutil

import pytest
from mlflow import MlflowClient

from etude.tracking.mirror import sync
from tests.tracking.nights import NightlyProject, Store, nothing_listening


@pytest.fixture(scope="session")
def after_outage(tmp_path_factory, tiny_model):
    """The folder after two nights on which the server was down. Each made a champion."""
    root = tmp_path_factory.mktemp("nights") / "project"
    with NightlyProject(root, tiny_model()) as project, nothing_listening() as address:
        project.set(tracking={"uri": f"http://{address}"})
        project.commit()
        project.reward("0123456789")
        project.run()
        project.set(start="champion")
        project.reward("123")
        project.run()
        assert len(project.promoted) == 2, project.json("report/decision.json")["reason"]
    return root


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Making one takes seconds."""
    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def copy_of_nights(after_outage, empty_store, tmp_path, tiny_model):
    def make(name):
        project = NightlyProject(tmp_path / name, tiny_model())
        shutil.copytree(after_outage, project.root, dirs_exist_ok=True)
        shutil.copy(empty_store, project.root)
        project.set(start="champion")
        project.track_with(uri=None)
        return project

    return make


@pytest.fixture
def nights(copy_of_nights):
    with copy_of_nights("project") as project:
        yield project


@pytest.fixture
def store(nights):
    """The project's own, with both nights in it."""
    sync(nights.files)
    return Store(nights.uri)
