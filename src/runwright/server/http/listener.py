"""Serves an ASGI application on the configured address, and lets requests finish at the end."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp

from runwright.concurrency import wait_until_set
from runwright.errors import Unavailable
from runwright.server.http.guard import guarded
from runwright.settings.server import ServerSettings

BACKLOG = 2048
# This outlasts a proxy's idle connections, so it never sends on one that we are closing.
KEEP_ALIVE_SECONDS = 130


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        """Renew the Date header each second. Uvicorn's own loop wakes ten times as often."""
        while not await self.on_tick(0):
            await wait_until_set(self.stopping, 1)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command. Uvicorn's handlers would cut off every event stream."""
        yield


@contextlib.asynccontextmanager
async def listening(application: ASGIApp, settings: ServerSettings) -> AsyncIterator[str]:
    """Serve during the block, and yield the base URL. Requests pass `guarded` first."""
    config = uvicorn.Config(
        guarded(application, settings),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_timeout,  # type: ignore[arg-type]
    )
    server = _Server(config)
    with bind(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if listener.family == socket.AF_INET6 else settings.host
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            server.stopping.set()
            await serving


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise Unavailable(
            f"Can't listen on {host}, port {port}: {cause.partition(' (')[0]}. "
            "Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, each reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
