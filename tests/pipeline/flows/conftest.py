import pytest

from tests.support.listener import listening_for_posts


@pytest.fixture(scope="module")
def webhook():
    with listening_for_posts() as server:
        yield server
