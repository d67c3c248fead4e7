import pytest

from runwright.runs.request import parse_request
from runwright.testing import ModelServer


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def app(make_app, server):
    return make_app(**server.settings, retry_delay=0)


@pytest.fixture
def ask(app):
    """Runs a task to its end, and gives the run's detail."""

    async def ask(task="Say something", on=app, user="ada", **options):
        created = await on.runs.create(user, parse_request(task, options))
        await on.runs.wait(user, created.run_id)
        return await on.runs.detail(user, created.run_id)

    return ask
