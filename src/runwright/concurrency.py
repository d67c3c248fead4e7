"""Gives every asyncio task an owner, which cancels it and waits for it."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

from runwright.errors import RunwrightError

T = TypeVar("T")

logger = logging.getLogger(__name__)


class TaskSet:
    """The tasks of a service that outlast the calls that start them.

    Unlike in an `asyncio.TaskGroup`, a task that fails leaves the others running. Its error is
    logged, unless it is a `RunwrightError`.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(
        self, work: Coroutine[Any, Any, T], *, inherit_context: bool = False
    ) -> asyncio.Task[T]:
        """Start a task. It sees the caller's context variables only with `inherit_context`."""
        task = asyncio.create_task(work, context=None if inherit_context else contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for the tasks that are running now, and cancel none."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def aclose(self) -> int:
        """Cancel the tasks and wait for them. Gives how many were still running."""
        running = [task for task in self._tasks if not task.done()]
        await cancel_and_wait(*running)
        return len(running)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RunwrightError):
            logger.error("Background work failed", exc_info=error)


class FaultLog:
    """Keeps a loop going through its errors, and logs one that repeats only the first time."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._last: dict[str, str] = {}

    @contextlib.contextmanager
    def catching(self, what: str) -> Iterator[None]:
        """Logs the block's error after the words `what`. An unexpected one gets its traceback."""
        try:
            yield
            self._last.pop(what, None)
        except Exception as error:
            if self._last.get(what) != str(error):
                is_expected = isinstance(error, RunwrightError)
                self._log.warning("%s: %s", what, error, exc_info=not is_expected)
            self._last[what] = str(error)


async def cancel_and_wait(*tasks: asyncio.Task[Any]) -> None:
    """Cancel each task and let it clean up, also if the caller is being cancelled itself."""
    if not (running := [task for task in tasks if not task.done()]):
        return
    import anyio

    for task in running:
        task.cancel()
    # Under the MCP SDK's cancel scope, every await is cancelled again.
    with anyio.CancelScope(shield=True):
        await asyncio.wait(running)


@contextlib.asynccontextmanager
async def alongside(work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Run `work` as a task during the block, and cancel it at the block's end."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        await cancel_and_wait(task)


async def wait_until_set(event: asyncio.Event, seconds: float | None) -> None:
    """Waits for the event, but for at most `seconds`.

    In Python 3.11, `asyncio.wait_for` would swallow a cancellation that comes with the event.
    """
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
