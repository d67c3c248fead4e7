"""Puts runs on DBOS's queues, each of which has a partition for each user.

A run becomes `queued` only in a transaction that also enqueues a workflow for it. A workflow that
finds its run already taken or moved does nothing, so one too many is harmless.

This uses DBOS's client, which leaves alone any DBOS application in the same process.
"""

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from sqlalchemy import Connection

from runwright.errors import DatabaseDown
from runwright.rights import Rights
from runwright.runs import lifecycle
from runwright.runs.records import NewRun, Run
from runwright.store.database import Database, make_engine
from runwright.store.notifications import notify

if TYPE_CHECKING:
    from dbos import DBOSClient, EnqueueOptions

P = ParamSpec("P")

APPLICATION = "runwright"
# Not the default, a hash of the code: queued runs must outlive an upgrade.
APPLICATION_VERSION = "1"
WORKFLOW = "serve_run"


def queue_name(queue: str) -> str:
    """DBOS's name for it, which is also the topic on which a new entry is announced."""
    return f"runs-{queue}"


@dataclass(frozen=True)
class QueueWriter:
    """Adds to the queue inside a transaction that also changes other tables."""

    connection: Connection
    client: "DBOSClient"
    new_record: Callable[[str, NewRun, Rights], Run]
    """It also picks the queue."""

    def submit(self, user: str, new: NewRun, rights: Rights) -> str:
        run = self.new_record(user, new, rights)
        lifecycle.insert_run(self.connection, run, None)
        _enqueue(self.connection, self.client, run)
        return run.id


class RunQueue:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.engine = make_engine(db.url, for_dbos=True)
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
            if run:
                _enqueue(connection, client, run)

        await self._db.write(write)

    async def withdraw(self, run: Run) -> None:
        """Deletes the entry of a queued run that this process has taken directly, or refused."""
        if run.queue and not run.ancestors:
            await asyncio.to_thread((await self.client()).delete_workflow, _workflow_id(run))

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
    if run.queue is None or run.ancestors:  # A child is taken by its parent's process.
        return
    options: EnqueueOptions = {
        "workflow_name": WORKFLOW,
        "workflow_id": _workflow_id(run),
        "queue_name": queue_name(run.queue),
        "queue_partition_key": run.user,
        "app_version": APPLICATION_VERSION,
    }
    client.enqueue_in_transaction(connection, options, run.id)
    notify(connection, queue_name(run.queue))


def _workflow_id(run: Run) -> str:
    return f"{run.id}.{run.attempt}.{run.queue}"
