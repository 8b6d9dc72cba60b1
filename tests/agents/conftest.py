from itertools import count

import pytest

from etude.config.compose import compose
from etude.pipeline.checks import check_agent
from etude.runner.spec import load_agent
from tests.support.scripted import scripted
from tests.support.stage import recording_gateway, run_agent


@pytest.fixture
def configure(tmp_path):
    def composed(params):
        (tmp_path / "params.yaml").write_text(f"{params}\nversions: {{v1: {{from: v0}}}}\n")
        return compose(tmp_path)

    return composed


@pytest.fixture
def play(tmp_path, configure):
    """The transcript of one rollout under these params, with a model that gives these replies."""
    numbers = count()

    def transcript(params, task, *replies):
        config, path = configure(params), tmp_path / f"{next(numbers)}.db"
        with recording_gateway(path, scripted(*replies), max_attempts=1) as store:
            store.publish(check_agent(config, tmp_path).resources)
            return run_agent(store, load_agent(config.settings.task, tmp_path), task=task)[0]

    return transcript
