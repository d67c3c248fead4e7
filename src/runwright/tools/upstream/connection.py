"""One connection to one server, from its handshake to its end."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import anyio
from anyio.abc import ObjectReceiveStream
from mcp import Client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.message import SessionMessage
from mcp_types import (
    Implementation,
    JSONRPCResponse,
    ListRootsResult,
    Root,
    ToolListChangedNotification,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from runwright.errors import first_cause
from runwright.tools.upstream.questions import Questions
from runwright.tools.upstream.replies import hide_from_validation
from runwright.tools.upstream.tasks import TasksExtension

DRAIN_SECONDS = 2
CLOSE_WAIT_SECONDS = 6
LISTEN_AGAIN_SECONDS = 2
# Pause during a flood of notifications, which would starve the event loop and other threads.
UNASKED_IN_A_ROW = 10
FLOOD_PAUSE_SECONDS = 0.003


class Transport(Protocol):
    def open(self) -> AbstractAsyncContextManager[Any]:
        """Opens the streams of an SDK transport."""

    def exit_report(self) -> str: ...


class McpConnection:
    """Runs the SDK's client in its own task, since one task must both enter and leave it."""

    client: Client

    def __init__(
        self,
        transport: Transport,
        mode: str,
        roots: Sequence[Path],
        on_tools_changed: Callable[[], None],
        questions: Questions | None = None,
    ) -> None:
        self.transport = transport
        self.calls_in_progress = 0
        self._roots = roots
        self._questions = questions
        self._on_tools_changed = on_tools_changed
        self._ended = asyncio.Event()
        self._opened = asyncio.Event()
        self._error: Exception | None = None
        self._scope = anyio.CancelScope()
        self._task = asyncio.create_task(self._run(mode))

    @property
    def is_open(self) -> bool:
        return not self._ended.is_set()

    async def opened(self) -> None:
        """Wait for the handshake, and raise what made it fail."""
        await self._opened.wait()
        if self._error:
            raise self._error

    def retire(self) -> None:
        """Starts closing the connection, without waiting for the end."""
        self._ended.set()
        allowed = CLOSE_WAIT_SECONDS if self._opened.is_set() else 0
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + allowed)

    async def aclose(self) -> None:
        self.retire()
        await asyncio.wait([self._task])

    async def _run(self, mode: str) -> None:
        self.client = Client(
            self._watched(),
            mode=mode,
            client_info=Implementation(name="runwright", version=version("runwright")),
            message_handler=self._handle,
            list_roots_callback=self._list_roots if self._roots else None,
            elicitation_callback=self._questions.answer if self._questions else None,
            extensions=[TasksExtension(self._questions)],
            validate_tool_results=False,
            cache=None,
        )
        try:
            with self._scope:
                async with self.client, anyio.create_task_group() as group:
                    group.start_soon(self._follow_changes)
                    self._opened.set()
                    await self._ended.wait()
                    # Let calls get their refusals, which prove that they never ran.
                    with anyio.move_on_after(DRAIN_SECONDS):
                        while self.calls_in_progress:
                            await asyncio.sleep(0.01)
                    group.cancel_scope.cancel()
        except Exception as error:
            self._error = first_cause(error)
        finally:
            self._ended.set()
            self._opened.set()

    @contextlib.asynccontextmanager
    async def _watched(self) -> AsyncIterator[Any]:
        async with self.transport.open() as (incoming, outgoing):
            yield _Watched(incoming, self._ended), outgoing

    async def _list_roots(self, context: object) -> ListRootsResult:
        return ListRootsResult(
            roots=[Root(uri=each.as_uri(), name=each.name) for each in self._roots]
        )

    async def _handle(self, message: object) -> None:
        if isinstance(message, ToolListChangedNotification):
            self._on_tools_changed()

    async def _follow_changes(self) -> None:
        """Subscribes to changes of the tool list, which the newer protocol needs."""
        tools = self.client.server_capabilities.tools
        is_newer = self.client.protocol_version in MODERN_PROTOCOL_VERSIONS
        while is_newer and tools and tools.list_changed:
            try:
                async with self.client.listen(tools_list_changed=True) as changes:
                    async for _ in changes:
                        self._on_tools_changed()
            except SubscriptionLost:
                self._on_tools_changed()
            except Exception:
                return  # A call of an unknown tool still lists them again.
            await asyncio.sleep(LISTEN_AGAIN_SECONDS)


class _Watched(ObjectReceiveStream[SessionMessage | Exception]):
    """Slows a flood of messages, and notes the stream's end so that the next call reconnects."""

    def __init__(
        self, incoming: ObjectReceiveStream[SessionMessage | Exception], ended: asyncio.Event
    ) -> None:
        self._incoming = incoming
        self._ended = ended
        self._unasked = 0

    async def receive(self) -> SessionMessage | Exception:
        if self._unasked == UNASKED_IN_A_ROW:
            self._unasked = 0
            await asyncio.sleep(FLOOD_PAUSE_SECONDS)
        received = await self._incoming.receive()
        is_answer = isinstance(getattr(received, "message", None), JSONRPCResponse)
        self._unasked = 0 if is_answer else self._unasked + 1
        hide_from_validation(received)
        return received

    async def aclose(self) -> None:
        self._ended.set()
        await self._incoming.aclose()
