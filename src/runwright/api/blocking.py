"""The blocking client: the async one, on an event loop in a thread of its own."""

import asyncio
import functools
import inspect
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, Self

from runwright.api.area import Area
from runwright.api.client import AsyncRunwright
from runwright.errors import Unavailable

CLOSED = "This client is closed. Make a new one."


class _Portal:
    """Runs calls from any thread on the one loop that the services live on."""

    def __init__(self, client: AsyncRunwright) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._closed = False
        self._calls: set[asyncio.Task[Any]] = set()
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(started)], name="runwright", daemon=True
        )
        self._thread.start()
        self._loop = started.result()
        _close_at_exit(weakref.WeakMethod(self.close))

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is self._thread:
            raise Unavailable("A callback can't wait for the client that called it. Use a thread.")
        with self._lock:
            if self._closed:
                raise Unavailable(CLOSED)
            work = self._run(functools.partial(function, *args, **kwargs))
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return self.blocking(future.result())
        except CancelledError:
            raise Unavailable(CLOSED) from None
        finally:
            future.cancel()  # After Ctrl-C, the work stops too.

    def blocking(self, value: Any) -> Any:
        if isinstance(value, Area):
            return Blocking(value, self)
        if isinstance(value, AsyncIterator):
            return self._iterate(value)
        if isinstance(value, list) and value and isinstance(value[0], Area):
            return [self.blocking(item) for item in value]
        return value

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _iterate(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        end = object()
        while (item := self.call(anext, items, end)) is not end:
            yield item

    async def _run(self, function: Callable[[], Any]) -> Any:
        if task := asyncio.current_task():
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
        result = function()
        return await result if inspect.isawaitable(result) else result

    async def _serve(self, started: Future[asyncio.AbstractEventLoop]) -> None:
        async with self._client:
            started.set_result(asyncio.get_running_loop())
            await self._stop.wait()
            for call in self._calls:
                call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)


def _close_at_exit(close: "weakref.WeakMethod[Callable[[], None]]") -> None:
    """Closing needs thread pools, which refuse work by the time that `atexit` runs.

    They stop in a hook of this same kind, and the hook that was added last runs first.
    """
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(lambda: (alive := close()) and alive())  # type: ignore[attr-defined]


class Blocking:
    """Has the attributes of an `Area`. Its methods wait for their results."""

    def __init__(self, area: Area, portal: _Portal) -> None:
        self._area = area
        self._portal = portal

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "aclose":
            raise AttributeError(name)
        value = getattr(self._area, name)
        if inspect.ismethod(value):
            return functools.wraps(value)(functools.partial(self._portal.call, value))
        return self._portal.blocking(value)

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._area) if not name.startswith("_") and name != "aclose"]

    def __repr__(self) -> str:
        return f"<blocking {self._area!r}>"


class Runwright(Blocking):
    """`AsyncRunwright` without `await`. It works from any thread, and under a running loop."""

    def __init__(self, **settings: Any) -> None:
        client = AsyncRunwright(**settings)
        super().__init__(client, _Portal(client))

    def close(self) -> None:
        """Stop the kernels and connections. Calls that other threads are waiting for fail."""
        self._portal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
