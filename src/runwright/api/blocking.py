"""The blocking client: the async one, on an event loop in a thread of its own."""

import asyncio
import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, Self

from anyio.from_thread import BlockingPortal

from runwright.api.base import UserApi
from runwright.api.client import AsyncRunwright
from runwright.concurrency import alongside
from runwright.errors import Unavailable

CLOSED = "This client is closed. Make a new one."


class _LoopThread:
    """Runs calls from any thread on the one loop that the services live on."""

    def __init__(self, client: AsyncRunwright) -> None:
        started: Future[BlockingPortal] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(client, started)], name="runwright", daemon=True
        )
        self._thread.start()
        self._portal = started.result()
        _close_at_exit(weakref.WeakMethod(self.close))

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is self._thread:
            raise Unavailable("A callback can't wait for the client that called it. Use a thread.")
        try:
            future = self._portal.start_task_soon(
                _run, functools.partial(function, *args, **kwargs)
            )
        except RuntimeError:
            raise Unavailable(CLOSED) from None
        try:
            return self.blocking(future.result())
        except CancelledError:
            raise Unavailable(CLOSED) from None
        finally:
            future.cancel()  # After Ctrl-C, the work stops too.

    def blocking(self, value: Any) -> Any:
        if isinstance(value, UserApi):
            return Blocking(value, self)
        if isinstance(value, AsyncIterator):
            return self._iterate(value)
        if isinstance(value, list) and value and isinstance(value[0], UserApi):
            return [self.blocking(item) for item in value]
        return value

    def close(self) -> None:
        if not self._thread.is_alive():  # A forked child has its parent's client, but no thread.
            return
        with contextlib.suppress(RuntimeError, CancelledError):  # It is closed already.
            self._portal.call(self._portal.stop, True)
        self._thread.join()

    async def _serve(self, client: AsyncRunwright, started: Future[BlockingPortal]) -> None:
        """Keeps this object alive, so that a client which the program has dropped is closed too."""
        async with client, BlockingPortal() as portal:
            started.set_result(portal)
            await portal.sleep_until_stopped()

    def _iterate(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        end = object()
        while (item := self.call(anext, items, end)) is not end:
            yield item


async def _run(function: Callable[[], Any]) -> Any:
    async def call() -> Any:
        result = function()
        return await result if inspect.isawaitable(result) else result

    # A task of its own is cancelled only once. anyio would also cancel each step of the cleanup.
    async with alongside(call()) as task:
        return await asyncio.shield(task)


def _close_at_exit(close: "weakref.WeakMethod[Callable[[], None]]") -> None:
    """Close the client when Python exits, while thread pools still accept work.

    `atexit` would be too late. The pools stop in a `threading` exit hook, and later hooks run
    first, so the pools' module is imported before this hook is added.
    """
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(lambda: (alive := close()) and alive())  # type: ignore[attr-defined]


class Blocking:
    """Wraps a `UserApi`, so that its async methods block until they have a result."""

    def __init__(self, api: UserApi, portal: _LoopThread) -> None:
        self._api = api
        self._loop = portal

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "aclose":
            raise AttributeError(name)
        value = getattr(self._api, name)
        if inspect.ismethod(value):
            return functools.wraps(value)(functools.partial(self._loop.call, value))
        return self._loop.blocking(value)

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._api) if not name.startswith("_") and name != "aclose"]

    def __repr__(self) -> str:
        return f"<blocking {self._api!r}>"


class Runwright(Blocking):
    """`AsyncRunwright` without `await`. It works from any thread, and under a running loop."""

    def __init__(self, **settings: Any) -> None:
        client = AsyncRunwright(**settings)
        super().__init__(client, _LoopThread(client))

    def close(self) -> None:
        """Stop the kernels and connections. Calls that other threads are waiting for fail."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
