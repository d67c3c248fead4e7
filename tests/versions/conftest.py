import pytest

from runwright import AsyncRunwright
from tests.versions.support import Office


@pytest.fixture
def office(home):
    return Office(home)


@pytest.fixture
async def client(home, office):
    async with AsyncRunwright(home=home, user="ada", tool_search="keyword") as client:
        yield client


@pytest.fixture
def app(client):
    return client._app
