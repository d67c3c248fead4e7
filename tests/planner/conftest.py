import pytest

from runwright.testing import ModelServer
from tests.planner import support


@pytest.fixture
def model():
    with ModelServer(lambda _request: support.finish()) as server:
        yield server


@pytest.fixture
def planner_app(make_app, model):
    """Builds an app with the scripted model, and fake Gmail and Slack."""
    support.received.clear()

    def make(**settings):
        usual = {"fake_client_factory": support.FACTORY, "tool_search": "keyword", "retry_delay": 0}
        return make_app(**usual | model.settings | settings)

    return make


@pytest.fixture
def app(planner_app):
    return planner_app()
