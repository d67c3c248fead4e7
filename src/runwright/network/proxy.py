"""The HTTP proxy. Each guest process reaches it by a port in its jail, or by socket pairs."""

import asyncio
import contextlib
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator

import h11

from runwright.concurrency import TaskSet
from runwright.network.certificates import Authority
from runwright.network.proxy_session import PortCaller, ProxySession
from runwright.network.requester import Requester
from runwright.sandbox.broker import Broker
from runwright.settings.network import NetworkSettings
from runwright.transport.connection import HttpConnection
from runwright.work import WorkContext

BACKLOG = 512
IN_FLIGHT_SECONDS = 0.1
"""macOS may destroy a socket in flight, so its sender keeps it open for this long."""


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
        serve = self._hand_out_pairs if listener.family == socket.AF_UNIX else self._accept
        self._listening = self._proxy.tasks.start(serve(listener))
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
        loop = asyncio.get_running_loop()
        server = await loop.create_server(
            self._new_connection, sock=listener, backlog=BACKLOG, start_serving=False
        )
        with contextlib.closing(server):
            await server.start_serving()
            await asyncio.Future()

    async def _hand_out_pairs(self, guest: socket.socket) -> None:
        """Answers each byte from the guest with one end of a new connection.

        The pair is made here. A guest that had held our end could make it block the event loop.
        """
        loop = asyncio.get_running_loop()
        guest.setblocking(False)
        with contextlib.suppress(OSError):  # Closing `guest` then fails those who wait on it.
            while await loop.sock_recv(guest, 1):
                try:
                    ours, theirs = socket.socketpair()
                except OSError:  # This process has too many files open.
                    await loop.sock_sendall(guest, b"!")
                    await asyncio.sleep(0)
                    continue
                with theirs:
                    await loop.connect_accepted_socket(self._new_connection, ours)
                    socket.send_fds(guest, [b"!"], [theirs.fileno()])
                    if sys.platform == "darwin":
                        loop.call_later(IN_FLIGHT_SECONDS, theirs.dup().close)

    def _new_connection(self) -> HttpConnection:
        return HttpConnection(h11.SERVER, self._proxy.settings.http_timeout, self._connected)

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
