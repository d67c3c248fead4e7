"""Puts runs on DBOS's queues: one queue a profile, with a partition for each user.

A run becomes `queued` only in a transaction that also enqueues a workflow for it. A workflow that
finds its run already taken does nothing, so one too many is harmless. A timer is a workflow that
DBOS holds back until its time.

This uses DBOS's client, which leaves alone any DBOS application in the same process.
"""

import asyncio
import contextvars
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from sqlalchemy import Connection, Engine, create_engine

from runwright.errors import DatabaseDown
from runwright.runs import lifecycle
from runwright.runs.records import NewRun, Run
from runwright.settings.profile import Profile
from runwright.store.database import Database, sqlite_engine
from runwright.store.notifications import notify
from runwright.store.schema import now

if TYPE_CHECKING:
    from dbos import DBOSClient, EnqueueOptions

P = ParamSpec("P")

APPLICATION = "runwright"
# Not the default, a hash of the code: queued runs must outlive an upgrade.
APPLICATION_VERSION = "1"
WORKFLOW = "serve_run"
TIMER_WORKFLOW = "serve_timer"
CONNECTIONS = 4


def queue_name(profile: str) -> str:
    """Also the topic on which a new entry is announced."""
    return f"runs-{profile}"


@dataclass(frozen=True)
class QueueWriter:
    """Adds to the queue inside a transaction that also changes other tables."""

    connection: Connection
    client: "DBOSClient"
    new_record: Callable[[str, NewRun], Run]

    def submit(self, user: str, new: NewRun, profile: Profile) -> str:
        run = self.new_record(user, new).model_copy(update={"profile": profile.digest})
        lifecycle.insert_run(self.connection, run, None, profile)
        _enqueue(self.connection, self.client, run)
        return run.id

    def set_timer(self, user: str, profile: str, due: datetime) -> str:
        """Gives its id. A process of that profile is handed it at least once, when it is due."""
        timer = f"timer.{uuid.uuid4().hex}"
        options = _placement(TIMER_WORKFLOW, timer, profile, user)
        options["delay_seconds"] = max(0, (due - now()).total_seconds())
        self.client.enqueue_in_transaction(self.connection, options, timer)
        notify(self.connection, queue_name(profile))
        return timer


class RunQueue:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.engine = _engine(db)
        self._client: DBOSClient | None = None
        self._opening = asyncio.Lock()

    async def client(self) -> "DBOSClient":
        """The first call imports DBOS and creates its tables, which takes about a second."""
        async with self._opening:
            if self._client is None:
                # An empty context, since the caller may be inside a workflow of its own.
                loop = asyncio.get_running_loop()
                self._client = await loop.run_in_executor(
                    None, contextvars.Context().run, self._open
                )
        return self._client

    async def write(
        self,
        change: Callable[Concatenate[Connection, P], Run | None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Makes `change`, and in the same transaction enqueues the run that it has left queued."""
        client = await self.client()

        def write(connection: Connection) -> None:
            run = change(connection, *args, **kwargs)
            if run and run.goes_through_queue:
                _enqueue(connection, client, run)

        await self._db.write(write)

    async def postpone(self, run: Run, seconds: float) -> None:
        """Enqueues a run again that this process was given and can't serve."""
        client, options = await self.client(), _options(run)
        options["workflow_id"] += f".{uuid.uuid4().hex}"
        options["delay_seconds"] = seconds
        await self._db.write(client.enqueue_in_transaction, options, run.id)

    async def withdraw(self, run: Run) -> None:
        """Deletes the entry of a queued run that this process has taken directly."""
        client = await self.client()
        await asyncio.to_thread(client.delete_workflow, _options(run)["workflow_id"])

    async def drop_timers(self, timers: Sequence[str]) -> None:
        if timers:
            await asyncio.to_thread((await self.client()).delete_workflows, list(timers))

    def close(self) -> None:
        if self._client:
            self._client.destroy()
        self.engine.dispose()

    def _open(self) -> "DBOSClient":
        from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer

        try:
            DBOS.migrate(self._db.url.render_as_string(hide_password=False))
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise DatabaseDown(f"Can't open the queue of runs: {cause}") from error
        return DBOSClient(
            system_database_engine=self.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
            lazy=True,
        )


def _enqueue(connection: Connection, client: "DBOSClient", run: Run) -> None:
    client.enqueue_in_transaction(connection, _options(run), run.id)
    notify(connection, queue_name(str(run.profile)))


def _options(run: Run) -> "EnqueueOptions":
    return _placement(WORKFLOW, f"{run.id}.{run.attempt}", str(run.profile), run.user)


def _placement(workflow: str, workflow_id: str, profile: str, user: str) -> "EnqueueOptions":
    return {
        "workflow_name": workflow,
        "workflow_id": workflow_id,
        "queue_name": queue_name(profile),
        "queue_partition_key": user,
        "app_version": APPLICATION_VERSION,
    }


def _engine(db: Database) -> Engine:
    """DBOS's own connections. Unlike ours, they expect the driver to begin transactions."""
    if db.is_sqlite:
        return sqlite_engine(db.url, "IMMEDIATE")
    timeout = {"connect_timeout": 10}
    return create_engine(
        db.url, connect_args=timeout, pool_size=CONNECTIONS, max_overflow=0, pool_pre_ping=True
    )
