"""An MCP server as a source of tools. It connects on first use, and reconnects when needed."""

from __future__ import annotations

import asyncio
import contextlib
import time
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from runwright.concurrency import cancel_and_wait
from runwright.errors import InvalidInput, RunwrightError, Unavailable
from runwright.gate.results import Reply, SignInRequired
from runwright.json_values import JsonObject
from runwright.settings.tools import ToolSettings
from runwright.store.files import delete_older, write_atomically
from runwright.tools.results import Contact
from runwright.tools.source import AskPerson, Tool
from runwright.tools.upstream.config.entry import ServerEntry

if TYPE_CHECKING:
    from runwright.tools.upstream.connection import McpConnection
    from runwright.tools.upstream.connector import Connector

BACK_OFF_SECONDS = (0, 0.5, 1, 2, 4, 8, 15, 30)


TOOLS = TypeAdapter(tuple[Tool, ...])


class StoredList:
    """A server's tools, cached on disk so that a search needn't start the server.

    If the file can't be read or written, the server is asked.
    """

    def __init__(self, home: Path, fingerprint: str) -> None:
        self._path = home / "tool-lists" / f"{fingerprint}.json"

    def read(self) -> tuple[tuple[Tool, ...], float] | None:
        """Returns the tools and the time at which they were listed, if they are stored."""
        try:
            return TOOLS.validate_json(self._path.read_bytes()), self._path.stat().st_mtime
        except (OSError, ValueError):
            return None

    def write(self, tools: tuple[Tool, ...], keep_seconds: float) -> None:
        with contextlib.suppress(OSError, ValueError):
            # Every edit of an entry leaves a list that nothing will read again.
            delete_older(self._path.parent, keep_seconds)
            write_atomically(self._path, TOOLS.dump_json(tools))

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


class McpSource:
    takes_any_slug = False

    def __init__(
        self, entry: ServerEntry, user: str, settings: ToolSettings, ask: AskPerson | None = None
    ) -> None:
        self.kind = entry.address.kind if entry.address else "invalid"
        self._entry = entry
        self._user = user
        self._settings = settings
        self._ask = ask
        # A server may list more tools to a client that takes questions.
        self._stored = StoredList(settings.home, entry.fingerprint(user) + ("-asks" if ask else ""))
        self._tools: tuple[Tool, ...] | None = None
        self._listed_at = 0.0
        self._changed = False
        self._is_silent = False
        self._connection: McpConnection | None = None
        self._syncing: asyncio.Task[tuple[Tool, ...] | RunwrightError] | None = None
        self._failures = 0
        self._last_failure: RunwrightError | None = None
        self._failed_at = 0.0
        self._retry_at = 0.0
        self._closed = False

    async def tools(self, *, fresh: bool = False) -> tuple[Tool, ...]:
        if fresh:
            self._changed, self._retry_at = True, 0
        elif self._tools is None:
            await self.known_tools()
        if time.time() - self._listed_at >= self._settings.tool_list_ttl:
            self._changed = True
        return await self.prepare() if self._tools is None or self._changed else self._tools

    async def known_tools(self) -> tuple[Tool, ...] | None:
        """Returns the last list, if there is one. The server is not started for this."""
        if self._tools is None and not self._last_failure:
            stored = await asyncio.to_thread(self._stored.read)
            if stored and self._tools is None:
                self._tools, self._listed_at = stored
        return self._tools

    async def prepare(self) -> tuple[Tool, ...]:
        if self._syncing is None or self._syncing.done():
            if self._is_connected and self._tools is not None and not self._changed:
                return self._tools
            if self._last_failure and (wait := self._retry_at - time.monotonic()) > 0:
                raise Unavailable(f"{self._last_failure} The next try is in {wait:.1f} s.")
            if self._closed:
                raise self._retired()
            # Use a task, so that all callers share one start and none of them can cancel it.
            self._syncing = asyncio.create_task(self._sync())
        syncing = self._syncing
        await asyncio.wait([syncing])
        result = self._retired() if syncing.cancelled() else syncing.result()
        if isinstance(result, RunwrightError):
            raise type(result)(*result.args)
        return result

    async def call(self, tool: Tool, arguments: JsonObject) -> Reply:
        from runwright.tools.upstream.calls import NotSent, call_once

        async def send() -> Reply:
            connection, timeout = await self._connected(), self._settings.tool_timeout
            reply = await call_once(self._connector, connection, tool, arguments, timeout)
            self._is_silent = False
            return reply

        try:
            return await send()
        except NotSent:
            # The server was restarted, or has forgotten the session. It has not seen this call.
            return await send()

    async def aclose(self) -> None:
        self._closed = True
        if self._syncing:
            await cancel_and_wait(self._syncing)
        await self._disconnect()

    @property
    def checked_at(self) -> datetime | None:
        moment = self._failed_at if self._last_failure else self._listed_at
        return datetime.fromtimestamp(moment, UTC) if moment else None

    @property
    def contact(self) -> Contact:
        if self._is_connected:
            return "silent" if self._is_silent else "open"
        return "ended" if self._connection else "none"

    @property
    def is_busy(self) -> bool:
        return self._connection is not None and self._connection.calls_in_progress > 0

    @property
    def _is_connected(self) -> bool:
        return self._connection is not None and self._connection.is_open

    @cached_property
    def _connector(self) -> Connector:
        if self._entry.address is None:
            raise InvalidInput(self._entry.problem)
        from runwright.tools.upstream.connector import Connector

        return Connector(self._entry, self._entry.address, self._settings, self._ask)

    async def _connected(self) -> McpConnection:
        if not self._is_connected:
            await self.prepare()
        if self._connection is None:
            raise self._retired()
        return self._connection

    async def _sync(self) -> tuple[Tool, ...] | RunwrightError:
        self._changed = False
        try:
            tools = await self._list_again()
            if tools is None:
                tools = await self._connect()
        except RunwrightError as error:
            self._note_failure(error)
            return error
        self._failures, self._last_failure, self._listed_at = 0, None, time.time()
        # An unchanged list keeps its identity, and with it the index and the generated module.
        if self._tools is None or TOOLS.dump_python(tools) != TOOLS.dump_python(self._tools):
            self._tools = tools
        await asyncio.to_thread(self._stored.write, tools, self._settings.tool_list_ttl)
        return self._tools

    async def _list_again(self) -> tuple[Tool, ...] | None:
        """Lists the tools on the open connection. Returns None if a new one is needed."""
        if self._connection is None or not self._connection.is_open:
            return None
        try:
            async with asyncio.timeout(self._settings.tool_connect_timeout):
                tools = await self._connector.list_tools(self._connection)
        except TimeoutError:
            # It may be busy with a call, which a new connection would end.
            is_stuck, self._is_silent = self._is_silent and not self.is_busy, True
            return None if is_stuck else self._tools
        except Exception:
            return None
        self._is_silent = False
        return tools

    async def _connect(self) -> tuple[Tool, ...]:
        connector = self._connector
        from runwright.tools.upstream.oauth import stored_auth

        await self._disconnect()
        auth = await stored_auth(self._entry, self._user, self._settings)
        timeout = self._settings.tool_connect_timeout
        self._connection, tools = await connector.connect(auth, self._note_change, timeout)
        return tools

    async def _disconnect(self) -> None:
        if self._connection:
            await self._connection.aclose()
            self._connection, self._is_silent = None, False

    def _note_change(self) -> None:
        self._changed = True

    def _note_failure(self, error: RunwrightError) -> None:
        self._tools, self._last_failure, self._failed_at = None, error, time.time()
        self._stored.delete()
        # Don't back off from a bad entry or a missing sign-in: a fix should work at once.
        if not isinstance(error, SignInRequired | InvalidInput):
            pause = BACK_OFF_SECONDS[min(self._failures, len(BACK_OFF_SECONDS) - 1)]
            self._failures, self._retry_at = self._failures + 1, time.monotonic() + pause

    def _retired(self) -> Unavailable:
        return Unavailable(f"{self._entry.name!r} was shut down, or its entry changed. Try again.")
