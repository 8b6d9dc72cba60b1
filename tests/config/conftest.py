import shutil

import pytest

from etude.config.compose import compose
from tests.support.projects import REPOSITORY

ONE_VERSION = "versions: {v1: {from: v0}}\n"


@pytest.fixture
def composed(tmp_path):
    shutil.copytree(REPOSITORY / "conf", tmp_path / "conf")

    def with_params(text):
        (tmp_path / "params.yaml").write_text(text if "versions" in text else text + ONE_VERSION)
        return compose(tmp_path)

    return with_params
