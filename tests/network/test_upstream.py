"""The connection pool: which address it connects to, and what it sends a second time."""

import socket
import sys

import pytest

from runwright import Unavailable
from runwright.settings.hosts import HostPattern
from runwright.transport.addresses import AddressRule
from runwright.transport.messages import Origin, Request
from runwright.transport.upstream import Upstream
from tests.network.support import plan
from tests.support.api import Api, Handler

pytestmark = pytest.mark.anyio


class OneRequestEach(Handler):
    """Answers a connection's first request, and hangs up when it has read the second."""

    has_answered = False

    def on_rates(self):
        if self.has_answered:
            self.close_connection = True
        else:
            super().on_rates()
        self.has_answered = True


async def test_on_a_stale_connection_a_read_is_repeated_and_a_write_is_not(make_app, monkeypatch):
    monkeypatch.setattr("runwright.transport.upstream.IDLE_SECONDS_FOR_WRITES", 30)
    code = """
        url = f"{HOST}/rates"
        return [await failure(url), await failure(url), await failure(url, content="once")]
    """
    with Api(handler=OneRequestEach) as host:
        app = make_app(allow_host=[host.host], confirm="off")
        first, second, write = await plan(app, code, host=host)
    assert (first, second) == (200, 200) and write.startswith("unknown")
    assert [each.method for each in host.seen] == ["GET", "GET", "GET", "POST"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has several loopback addresses")
async def test_the_first_permitted_address_that_answers_is_used(plain):
    port = plain.server_port

    async def resolver(_name):
        return ["127.0.0.3", "127.0.0.2", "127.0.0.1"]

    async def status(*listed):
        rule = AddressRule([*map(HostPattern.parse, listed)], "127.0.0.1", 0, resolver=resolver)
        upstream = Upstream(rule, timeout=20)
        request = Request("GET", Origin("http", "api.test", port), b"/rates", [])
        async with upstream.send(request, has_secret=False) as (response, _):
            return response.status

    with socket.create_server(("127.0.0.3", port)) as unlisted, socket.socket() as refusing:
        refusing.bind(("127.0.0.2", port))
        assert await status("127.0.0.2", "127.0.0.1") == 200
        with pytest.raises(Unavailable, match="connection refused"):
            await status("127.0.0.2")
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()
