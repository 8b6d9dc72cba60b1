from contextlib import ExitStack

import pytest

from tests.support.serving import Server


@pytest.fixture
def serve(tmp_path):
    """A function that starts a server in this process. All of a test's share one project."""
    with ExitStack() as stack:
        yield lambda *model, **options: Server(
            stack, options.pop("root", tmp_path), *model, **options
        )
