import pytest

from tests.approvals.support import Shop


@pytest.fixture
def shop(home):
    return Shop(home)


@pytest.fixture
def app(make_app, shop):
    return make_app()
