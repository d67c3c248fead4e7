"""Wakes whoever waits for a change in the database, in this process or another.

A topic is hashed to one of a fixed number of slots, so a waiter may wake for nothing. It always
reads the database to see what has changed.
"""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import os
import threading
import time
import weakref
import zlib
from collections.abc import AsyncIterator, Collection

from sqlalchemy import URL, Connection, text

from runwright.concurrency import wait_until_set

SLOTS = 4096
STAMP_BYTES = 8
SHORTEST_POLL = 0.002
LONGEST_POLL = 0.05
# After five seconds with no change, polls are most of what the process costs.
POLLS_UNTIL_IDLE, IDLE_POLL = 100, 0.1
CHANNEL = "runwright"
INCIDENTS = "incidents"
"""The topic of every change that may open or close an incident."""

_NOTIFY = text(f"SELECT pg_notify('{CHANNEL}', :slot)")

logger = logging.getLogger(__name__)


def notify(connection: Connection, topic: str) -> None:
    """Wakes the readers of `db.changes(topic)` once the enclosing `db.write` has committed."""
    slot, pending = _slot(topic), connection.info["notified"]
    if slot not in pending and connection.dialect.name == "postgresql":
        connection.execute(_NOTIFY, {"slot": str(slot)})
    pending.add(slot)


class Notifications:
    """Carries notifications between processes.

    Postgres uses LISTEN/NOTIFY. With SQLite, a writer stamps the slot in a small file beside the
    database, and each waiting process polls that file.
    """

    def __init__(self, url: URL) -> None:
        self._url = url
        self._stamps: int | None = None
        if url.get_backend_name() == "sqlite":
            self._stamps = os.open(f"{url.database}-notify", os.O_RDWR | os.O_CREAT, 0o600)
        self._events = weakref.WeakValueDictionary[int, asyncio.Event]()
        self._listener: asyncio.Task[None] | None = None

    async def changes(self, topic: str, every: float) -> AsyncIterator[None]:
        while True:
            # Taken before the caller reads, so that a change during the read isn't missed.
            changed = self._events.setdefault(_slot(topic), asyncio.Event())
            self._listen()
            yield
            await wait_until_set(changed, every)

    def committed(self, slots: Collection[int]) -> None:
        """Announces the slots of a committed transaction. It runs on the writer's thread."""
        if self._stamps is not None:
            try:
                for slot in slots:
                    os.pwrite(self._stamps, os.urandom(STAMP_BYTES), slot * STAMP_BYTES)
            except OSError as error:  # The write has committed, so it must not fail now.
                logger.warning("Other processes will notice a change late: %s", error)
        if (listener := self._listener) and not listener.done():
            listener.get_loop().call_soon_threadsafe(self._wake, slots)

    def close(self) -> None:
        if self._listener:
            self._listener.cancel()
        if self._stamps is not None:
            os.close(self._stamps)
            self._stamps = None

    def _wake(self, slots: Collection[int]) -> None:
        for slot in slots:
            if event := self._events.pop(slot, None):
                event.set()

    def _listen(self) -> None:
        if self._listener is None or self._listener.done():
            if self._url.get_backend_name() == "sqlite":
                listening = self._poll_stamps(self._read_stamps())
            else:
                listening = self._listen_to_postgres()
            self._listener = asyncio.create_task(listening, context=contextvars.Context())

    def _read_stamps(self) -> bytes:
        stamps = self._stamps
        return b"" if stamps is None else os.pread(stamps, SLOTS * STAMP_BYTES, 0)

    async def _poll_stamps(self, seen: bytes) -> None:
        pause = SHORTEST_POLL
        while True:
            await (asyncio.sleep(pause) if pause < LONGEST_POLL else self._wait_for_stamp(seen))
            before, seen = seen, self._read_stamps()
            pause = min(pause * 1.25, LONGEST_POLL)
            if seen != before:
                slots = [
                    each for each in self._events if _stamp(seen, each) != _stamp(before, each)
                ]
                self._wake(slots)
                pause = SHORTEST_POLL if slots else pause

    async def _wait_for_stamp(self, seen: bytes) -> None:
        """Polls in a thread, which takes half as much CPU as waking an idle event loop."""
        loop, is_over = asyncio.get_running_loop(), asyncio.Event()

        def poll() -> None:
            with contextlib.suppress(OSError, RuntimeError):  # The file or the loop was closed.
                for count in itertools.count():
                    time.sleep(LONGEST_POLL if count < POLLS_UNTIL_IDLE else IDLE_POLL)
                    if is_over.is_set() or self._read_stamps() != seen:
                        break
                loop.call_soon_threadsafe(is_over.set)

        threading.Thread(target=poll, name="stamps", daemon=True).start()
        try:
            await is_over.wait()
        finally:
            is_over.set()

    async def _listen_to_postgres(self) -> None:
        import psycopg
        from tenacity import retry, retry_if_exception_type, wait_exponential

        address = self._url.set(drivername="postgresql").render_as_string(hide_password=False)

        @retry(retry=retry_if_exception_type(psycopg.Error), wait=wait_exponential(0.1, max=2))
        async def listen() -> None:
            connecting = psycopg.AsyncConnection.connect(address, autocommit=True)
            async with await connecting as connection:
                await connection.execute(f"LISTEN {CHANNEL}")
                self._wake(list(self._events))  # Some may have been sent while nobody listened.
                async for message in connection.notifies():
                    self._wake([int(message.payload)])

        await listen()


def _slot(topic: str) -> int:
    return zlib.crc32(topic.encode(errors="surrogatepass")) % SLOTS


def _stamp(stamps: bytes, slot: int) -> bytes:
    return stamps[slot * STAMP_BYTES : (slot + 1) * STAMP_BYTES]
