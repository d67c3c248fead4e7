"""DBOS itself, which takes runs off this process's queue and recovers a dead process's share.

DBOS is one object a process, and importing this registers a workflow with it. So only `serve`,
`web` and `worker` get here, never a program that uses the Python API. Every method blocks.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar

from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer
from sqlalchemy import Engine

from runwright.errors import Unavailable
from runwright.runs.engine.queue import APPLICATION, APPLICATION_VERSION, WORKFLOW

DELETED_AT_ONCE = 1000

Serve = Callable[[str], Coroutine[Any, Any, None]]


class DbosApp:
    current: ClassVar["DbosApp | None"] = None

    def __init__(self, queue: str, loop: asyncio.AbstractEventLoop, serve: Serve) -> None:
        """`serve` is run on `loop`, with the id of each run that is dequeued."""
        self._queue = queue
        self._loop = loop
        self._serve = serve

    def launch(self, client: DBOSClient, engine: Engine, process_id: str, slots: int) -> None:
        if DbosApp.current:
            raise Unavailable("Another part of this process already serves a queue.")
        client.register_queue(
            self._queue,
            worker_concurrency=slots,
            partition_worker_concurrency=slots,  # Any limit on partitions makes DBOS rotate them.
            polling_interval_sec=10,  # The worker calls `wake`, at least once a second.
        )
        config: DBOSConfig = {
            "name": APPLICATION,
            "application_version": APPLICATION_VERSION,
            "executor_id": process_id,
            "system_database_engine": engine,
            "run_migrations": False,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "CRITICAL",
            "enable_otlp": False,
            "use_listen_notify": False,
            # Nothing listens, but stopping waits for one round.
            "notification_listener_polling_interval_sec": 0.1,
        }
        DbosApp.current = self
        try:
            DBOS(config=config)
            DBOS.listen_queues([self._queue])
            DBOS.launch()
        except BaseException:
            self.stop()
            raise

    def wake(self) -> None:
        """Does not block."""
        if DbosApp.current is self:
            DBOS.wake_queue(self._queue)

    def holders(self) -> set[str]:
        """The processes that have dequeued a workflow and not finished it."""
        return {each.executor_id for each in self._workflows("PENDING") if each.executor_id}

    def recover(self, dead: set[str]) -> None:
        DBOS.recover_workflows(list(dead))
        self.wake()

    def delete_finished(self) -> None:
        """A run's record is in our tables, so nobody reads a finished workflow."""
        while finished := self._workflows("SUCCESS", DELETED_AT_ONCE):
            DBOS.delete_workflows([each.workflow_id for each in finished])

    def stop(self) -> None:
        """Takes no more runs. Those in hand go on, since they are tasks on the app's loop."""
        if DbosApp.current is self:
            DbosApp.current = None
            DBOS.destroy()

    def _workflows(self, status: str, limit: int | None = None) -> list[Any]:
        return DBOS.list_workflows(
            status=status, queue_name=self._queue, limit=limit, load_input=False, load_output=False
        )


# `RUNWRIGHT_MAX_RUN_ATTEMPTS` limits recoveries, and fails the run where users can see it.
@DBOS.workflow(name=WORKFLOW, max_recovery_attempts=None)
async def serve_run(run_id: str) -> None:
    """Runs on DBOS's loop, and holds a slot of the queue while the work is done on ours."""
    app, task = DbosApp.current, asyncio.current_task()
    if app is None or task is None:
        raise asyncio.CancelledError  # DBOS is stopping. The workflow stays to be recovered.
    task.add_done_callback(lambda _: app.wake())  # By then the slot is free for the next run.
    submit, work = asyncio.run_coroutine_threadsafe, app._serve(run_id)
    await asyncio.wrap_future(contextvars.Context().run(submit, work, app._loop))
