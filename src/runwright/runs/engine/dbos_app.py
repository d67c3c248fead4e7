"""Runs DBOS, which takes runs off this process's queue and recovers those of dead processes.

DBOS is a singleton, and importing this module registers a workflow with it. So only `serve`, `web`
and `worker` import it, never a program that uses the Python API. The methods block.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar

from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer
from sqlalchemy import Engine

from runwright.errors import Unavailable
from runwright.runs.engine.queue import APPLICATION, APPLICATION_VERSION, WORKFLOW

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
        """Has DBOS look at the queue now. Unlike the other methods, this doesn't block."""
        if DbosApp.current is self:
            DBOS.wake_queue(self._queue)

    def executors(self) -> set[str]:
        """Returns the ids of the processes that have dequeued a workflow and not finished it."""
        pending = DBOS.list_workflows(
            status="PENDING", queue_name=self._queue, load_input=False, load_output=False
        )
        return {each.executor_id for each in pending if each.executor_id}

    def recover(self, dead: set[str]) -> None:
        DBOS.recover_workflows(list(dead))
        self.wake()

    def stop(self) -> None:
        """Stops taking runs. Those in progress go on, since they are tasks on the app's loop."""
        if DbosApp.current is self:
            DbosApp.current = None
            DBOS.destroy()


# `RUNWRIGHT_MAX_RUN_ATTEMPTS` limits recoveries, and fails the run where users can see it.
@DBOS.workflow(name=WORKFLOW, max_recovery_attempts=None)
async def serve_run(run_id: str) -> None:
    """Holds a slot of the queue, on DBOS's event loop, while the app's loop executes the run."""
    app, task = DbosApp.current, asyncio.current_task()
    if app is None or task is None:
        raise asyncio.CancelledError  # DBOS is stopping. The workflow stays to be recovered.
    task.add_done_callback(lambda _: app.wake())  # By then the slot is free for the next run.
    submit, work = asyncio.run_coroutine_threadsafe, app._serve(run_id)
    await asyncio.wrap_future(contextvars.Context().run(submit, work, app._loop))
