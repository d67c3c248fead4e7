"""The HTTP proxy. It listens inside jails, on a port for each guest process."""

import asyncio
import contextlib
import socket
from collections import Counter
from collections.abc import Callable, Iterator

import h11

from runwright.concurrency import TaskSet
from runwright.network.certificates import Authority
from runwright.network.connection import HttpConnection
from runwright.network.proxy_session import PortCaller, ProxySession
from runwright.network.requester import Requester
from runwright.sandbox.broker import Broker
from runwright.settings.network import NetworkSettings
from runwright.work import WorkContext

BACKLOG = 512


class HttpProxy:
    def __init__(self, settings: NetworkSettings, requester_of: Callable[[str], Requester]) -> None:
        self.settings = settings
        self.authority = Authority()
        self.certificate = self.authority.certificate
        self.connections: Counter[str] = Counter()
        """The number of open connections, by user."""
        self.tasks = TaskSet()
        self._requester_of = requester_of

    def new_port(self, user: str) -> "Port":
        return Port(self, user, self._requester_of(user))

    async def aclose(self) -> None:
        """Cancels the requests, and waits so that the journal learns how each one ended."""
        await self.tasks.aclose()


class Port:
    """The proxy's listener for one guest process. It implements `sandbox.proxy.ProxyPort`."""

    def __init__(self, proxy: HttpProxy, user: str, requester: Requester) -> None:
        self._proxy = proxy
        self._user = user
        self._requester = requester
        self._caller: PortCaller | None = None
        self._listening: asyncio.Task[None] | None = None
        self._sessions: dict[asyncio.Task[None], HttpConnection] = {}
        self._is_closed = False

    def listen(self, listener: socket.socket) -> None:
        if self._is_closed:
            listener.close()
            return
        # The task inherits no context: a request belongs to the execution that is then running.
        self._listening = self._proxy.tasks.start(self._accept(listener))
        self._listening.add_done_callback(lambda _: listener.close())

    @contextlib.contextmanager
    def serving(self, broker: Broker, work: WorkContext) -> Iterator[list[str]]:
        self._caller = PortCaller(broker, work)
        try:
            yield self._caller.problems
        finally:
            self._caller = None

    def disconnect(self) -> None:
        for session in self._sessions:
            session.cancel()

    def close(self) -> None:
        self._is_closed = True
        if self._listening:
            self._listening.cancel()
        self.disconnect()

    async def _accept(self, listener: socket.socket) -> None:
        def new_connection() -> HttpConnection:
            return HttpConnection(h11.SERVER, self._proxy.settings.http_timeout, self._connected)

        loop = asyncio.get_running_loop()
        server = await loop.create_server(
            new_connection, sock=listener, backlog=BACKLOG, start_serving=False
        )
        with contextlib.closing(server):
            await server.start_serving()
            await asyncio.Future()

    def _connected(self, connection: HttpConnection) -> None:
        proxy = self._proxy
        session = ProxySession(connection, proxy.authority, self._requester, lambda: self._caller)
        if self._is_closed:
            connection.abort()
        elif proxy.connections[self._user] >= proxy.settings.http_connections:
            session.turn_away(proxy.settings.http_connections)
        else:
            proxy.connections[self._user] += 1
            task = proxy.tasks.start(session.serve())
            self._sessions[task] = connection
            task.add_done_callback(self._ended)

    def _ended(self, session: asyncio.Task[None]) -> None:
        self._proxy.connections[self._user] -= 1
        self._sessions.pop(session).abort()
