"""The server's own proxy settings, against a proxy on loopback."""

import base64
import contextlib
import socket
import threading

import pytest

from tests.network.support import KEY, plan
from tests.support.api import Api, Handler

pytestmark = pytest.mark.anyio

LOGIN = f"Basic {base64.b64encode(b'ada:p@ss').decode()}"


class Tunnels(Handler):
    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        if self.headers["Proxy-Authorization"] != LOGIN:
            self.reply(407, b"")
            return
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as host:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(host, self.connection), daemon=True).start()
            copy(self.connection, host)
        self.close_connection = True


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)


async def test_requests_take_the_operators_proxy(start, api, other, plain, monkeypatch):
    with Api(handler=Tunnels) as proxy, Api(KEY) as local:
        proxy.tunnels = []
        secrets = [f"API_KEY@{each.host}" for each in (api, local)]
        app = start(secret=secrets, allow_host=[other.host, plain.host])

        async def get(mock, headers="{}"):
            code = f"return await failure(URL + '/rates', headers={headers})"
            return await plan(app, code, url=mock)

        monkeypatch.setenv("HTTPS_PROXY", f"http://ada:wrong@{proxy.host}")
        refusal = await get(api, "AUTH")
        assert "HTTP 407" in refusal and "wrong" not in refusal
        for name in ("HTTPS_PROXY", "http_proxy"):
            monkeypatch.setenv(name, f"http://ada:p%40ss@{proxy.host}")
        monkeypatch.setenv("NO_PROXY", other.host)
        statuses = [await get(api, "AUTH"), await get(other), await get(plain)]
        statuses.append(await get(local, "AUTH"))  # With no TLS, the proxy would see the key.
    assert statuses == [200] * 4
    assert proxy.tunnels == [api.host] * 2
    (forwarded,) = proxy.seen
    assert forwarded.target == f"{plain.url}/rates"
    assert forwarded.headers["Proxy-Authorization"] == LOGIN
    assert "Proxy-Authorization" not in api.seen[0].headers
