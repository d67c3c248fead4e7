import pytest

from tests.approvals.support import Shop
from tests.support.api import Api, Handler


@pytest.fixture
def shop(home):
    return Shop(home)


@pytest.fixture
def app(make_app, shop):
    return make_app(tool_search="keyword")


class Flaky(Handler):
    def on_flaky(self):
        self.reply(self.server.status, b"")

    def on_busy(self, wait, code="429"):
        self.reply(int(code), b"", {"Retry-After": wait})


@pytest.fixture
def api():
    with Api(handler=Flaky) as api:
        api.status = 503
        yield api
