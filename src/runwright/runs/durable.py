"""Checkpoints, kept by DBOS. Import this only when there is a run to serve.

Each attempt at a run is one workflow, and each piece of its work a step. A later attempt finds
the finished steps by name, so steps may start in any order. DBOS's own recovery is not used: it
hands a workflow to any process, whether or not that one has the key and tools for it.
"""

import asyncio
import contextlib
import contextvars
import sqlite3
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer, SetWorkflowID
from filelock import FileLock
from sqlalchemy import URL, Engine, create_engine, event

from runwright.errors import Unavailable
from runwright.runs.records import Run
from runwright.store.database import BUSY_TIMEOUT_SECONDS, THREADS, Database

T = TypeVar("T")

# Not the default, a hash of the code: checkpoints must outlive an upgrade.
APPLICATION_VERSION = "1"
TURN_POLL_SECONDS = 0.05


class Checkpoints:
    """The steps of one attempt. A step's result is JSON text."""

    def __init__(self, finished: dict[str, str]) -> None:
        self._finished = finished
        self._workflow = contextvars.copy_context()

    async def step(self, name: str, work: Callable[[], Awaitable[str]]) -> str:
        if name not in self._finished:
            failures: list[Exception] = []

            async def checkpointed() -> str | None:
                try:
                    return await work()
                except Exception as failure:  # Kept from DBOS, which would store and log it.
                    failures.append(failure)
                    return None

            # The caller may be any task, such as one that serves guest code.
            step = DBOS.run_step_async({"name": name}, checkpointed)
            result = await asyncio.create_task(step, context=self._workflow.copy())
            if result is None:
                raise failures[0]
            self._finished[name] = result
        return self._finished[name]


class _SharedDbos:
    """DBOS is one object a process, bound to one database.

    Apps on that database share it, from any thread. An app on another database gets it as soon
    as no workflow is running.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._url: URL | None = None
        self._engine: Engine | None = None
        self._clients: weakref.WeakSet[Database] = weakref.WeakSet()
        self._leases: Counter[asyncio.AbstractEventLoop] = Counter()

    @contextlib.asynccontextmanager
    async def lease(self, db: Database, home: Path) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        while not self._join(db, loop):
            if not await _off_loop(lambda: self._bind(db, home)):
                await asyncio.sleep(TURN_POLL_SECONDS)
        try:
            yield
        finally:
            with self._lock:  # Never held for long while there is a lease.
                self._leases -= Counter([loop])
                if loop not in self._leases:
                    # DBOS has put its own pool there, which ends when DBOS does.
                    loop.set_default_executor(ThreadPoolExecutor(thread_name_prefix="asyncio"))

    def leave(self, db: Database) -> None:
        with self._lock:
            self._clients.discard(db)
            if not self._clients and not self._leases:
                self._shut_down()

    def _join(self, db: Database, loop: asyncio.AbstractEventLoop) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if self._url == db.url:
                self._clients.add(db)
                self._leases[loop] += 1
            return self._url == db.url
        finally:
            self._lock.release()

    def _bind(self, db: Database, home: Path) -> bool:
        with self._lock:
            if self._url != db.url and not self._leases:
                self._shut_down()
                try:
                    with FileLock(home / "upgrade.lock"):
                        self._launch(db)
                except Exception as error:
                    self._shut_down()
                    cause = str(error).partition("\n")[0]
                    raise Unavailable(f"Can't open the checkpoints of runs: {cause}") from error
            return self._url == db.url

    def _launch(self, db: Database) -> None:
        self._url = db.url
        config: DBOSConfig = {
            "name": "runwright",
            "application_version": APPLICATION_VERSION,
            # A new id, so that DBOS resumes nothing by itself.
            "executor_id": uuid.uuid4().hex,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "CRITICAL",
            "enable_otlp": False,
            "use_listen_notify": False,
            "sys_db_pool_size": THREADS,
            "system_database_url": db.url.render_as_string(hide_password=False),
        }
        if db.is_sqlite:
            self._engine = _sqlite_engine(Path(str(db.url.database)).with_suffix(".steps.db"))
            config["system_database_engine"] = self._engine
            config["system_database_url"] = str(self._engine.url)
        DBOS(config=config)
        DBOS.launch()
        self._clients.add(db)

    def _shut_down(self) -> None:
        if self._url is not None:
            DBOS.destroy()
        if self._engine is not None:
            self._engine.dispose()
        self._url = self._engine = None
        self._clients.clear()


_shared = _SharedDbos()
_body: contextvars.ContextVar[Callable[[], Awaitable[None]]] = contextvars.ContextVar("body")


@DBOS.workflow(name="run")
async def _workflow() -> None:
    await _body.get()()


async def run_durably(
    db: Database, home: Path, run: Run, work: Callable[[Checkpoints], Awaitable[None]]
) -> None:
    async with _shared.lease(db, home):
        *earlier, current = _workflow_ids(run.id, run.attempt)
        finished = await asyncio.to_thread(_finished_steps, earlier) if earlier else {}
        _body.set(lambda: work(Checkpoints(finished)))
        with SetWorkflowID(current):
            await _workflow()


async def forget(db: Database, home: Path, attempts: Mapping[str, int]) -> None:
    """Deletes the checkpoints of runs, given with their counts of attempts."""
    ids = [each for run_id, count in attempts.items() for each in _workflow_ids(run_id, count)]
    async with _shared.lease(db, home):
        await asyncio.to_thread(DBOS.delete_workflows, ids)


async def leave(db: Database) -> None:
    await _off_loop(lambda: _shared.leave(db))


def _workflow_ids(run_id: str, attempts: int) -> list[str]:
    return [f"{run_id}.{attempt}" for attempt in range(1, attempts + 1)]


def _finished_steps(workflow_ids: list[str]) -> dict[str, str]:
    finished: dict[str, str] = {}
    for workflow in DBOS.list_workflows(workflow_ids=workflow_ids, sort_desc=False):
        for step in DBOS.list_workflow_steps(workflow.workflow_id):
            if isinstance(step["output"], str):
                finished[step["function_name"]] = step["output"]
    return finished


async def _off_loop(work: Callable[[], T]) -> T:
    """Not on the loop's default pool, which may be the one that `work` shuts down."""
    pool = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(pool.submit(work))
    finally:
        pool.shutdown(wait=False)


def _sqlite_engine(file: Path) -> Engine:
    """A file of its own, so that DBOS's threads and ours don't sleep on one write lock."""
    engine = create_engine(
        URL.create("sqlite", database=str(file)),
        connect_args={"timeout": BUSY_TIMEOUT_SECONDS, "isolation_level": "IMMEDIATE"},
        # Threads that queue for the one connection are woken at once.
        pool_size=1,
        max_overflow=0,
        pool_timeout=BUSY_TIMEOUT_SECONDS,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: object) -> None:
        for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine
