import pytest

from tests.support.cluster import two_nodes


@pytest.fixture
def cluster(project):
    with two_nodes(hidden=project.root) as started:
        yield started
