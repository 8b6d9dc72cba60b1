import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def _home_of_git(tmp_path_factory):
    """Leaves git no settings but the tests' own."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.startswith(("GIT_AUTHOR", "GIT_COMMITTER", "GIT_CONFIG")):
                patch.delenv(name)
        path = tmp_path_factory.mktemp("git") / "config"
        path.write_text("[user]\nname = tests\nemail = tests@example.invalid\n")
        patch.setenv("GIT_CONFIG_GLOBAL", str(path))
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        yield path


@pytest.fixture
def git_config(_home_of_git):
    """The file of those settings, for a test to change."""
    before = _home_of_git.read_text()
    yield _home_of_git
    _home_of_git.write_text(before)
