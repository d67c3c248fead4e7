"""Puts runs on DBOS's queues, each of which has a partition for each user.

A run is put on a queue only in a transaction that also enqueues a workflow for it. A workflow that
finds its run already taken or moved does nothing, so one too many is harmless. A program's queue
needs no workflows, since a program takes its runs itself.

This uses DBOS's client, which leaves alone any DBOS application in the same process.
"""

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from sqlalchemy import Connection, select

from runwright.errors import DatabaseDown
from runwright.runs import lifecycle
from runwright.runs.engine.routing import OF_PROGRAM
from runwright.runs.records import NewRun, Run, WithRun
from runwright.store.database import Database, make_engine
from runwright.store.notifications import notify
from runwright.store.tables.runs import runs

if TYPE_CHECKING:
    from dbos import DBOSClient, EnqueueOptions

P = ParamSpec("P")

APPLICATION = "runwright"
# Not the default, a hash of the code: queued runs must outlive an upgrade.
APPLICATION_VERSION = "1"
WORKFLOW = "serve_run"
DELETED_AT_ONCE = 500


def queue_name(queue: str) -> str:
    """Returns DBOS's name for a queue. A new entry is announced on the topic of that name."""
    return f"runs-{queue}"


@dataclass(frozen=True)
class QueueWriter:
    """Adds to the queue inside a transaction that also changes other tables."""

    connection: Connection
    client: "DBOSClient | None"
    """None if this process is sure to take the run itself."""
    new_record: Callable[[str, NewRun], Run]
    place: Callable[[Run], Run]
    """Picks a run's queue."""

    def submit(self, user: str, new: NewRun) -> str:
        """Queues a run, which must name its rights, and returns its id."""
        assert new.rights, "A transaction's thread doesn't know the rights of the current work."
        return self.add(self.new_record(user, new), new.also)

    def add(self, run: Run, also: WithRun | None) -> str:
        lifecycle.insert_run(self.connection, run := self.place(run), None)
        if also:
            also(self.connection, run.id)
        if self.client:
            _enqueue(self.connection, self.client, run)
        return run.id


class RunQueue:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.engine = make_engine(db.url, for_dbos=True)
        self._client: DBOSClient | None = None
        self._opening = asyncio.Lock()

    async def client(self) -> "DBOSClient":
        """Returns DBOS's client. The first call imports DBOS and creates its tables."""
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
        if _has_workflow(run):
            await asyncio.to_thread((await self.client()).delete_workflow, _workflow_id(run))

    async def delete_spent(self, may_load_dbos: bool) -> None:
        """Deletes the workflows of all queues that are over, or whose run has been deleted."""
        if self._client or may_load_dbos:
            client, loop = await self.client(), asyncio.get_running_loop()
            await loop.run_in_executor(None, contextvars.Context().run, self._delete_spent, client)

    def close(self) -> None:
        if self._client:
            self._client.destroy()
        self.engine.dispose()

    def _delete_spent(self, client: "DBOSClient") -> None:
        found = client.list_workflows(name=WORKFLOW, load_input=False, load_output=False)
        for start in range(0, len(found), DELETED_AT_ONCE):
            some = found[start : start + DELETED_AT_ONCE]
            run_of = {each.workflow_id: each.workflow_id.partition(".")[0] for each in some}
            with self._db.reading() as connection:
                query = select(runs.c.id).where(runs.c.id.in_(run_of.values()))
                kept = set(connection.scalars(query))
            spent = [
                each.workflow_id
                for each in some
                if each.status not in ("ENQUEUED", "PENDING")
                or run_of[each.workflow_id] not in kept
            ]
            if spent:
                client.delete_workflows(spent)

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


def _has_workflow(run: Run) -> bool:
    """Says whether DBOS knows of a queued run. A child is taken by its parent's process."""
    return not (run.queue is None or run.queue.startswith(OF_PROGRAM) or run.ancestors)


def _enqueue(connection: Connection, client: "DBOSClient", run: Run) -> None:
    if not (run.queue and _has_workflow(run)):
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
