"""Handles a run whose call waits for approval.

The run's code stays alive. Past a limit, or when its process ends, the run is suspended, so that it
has no process, and an answer then queues it for a replay.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy import Connection, bindparam, select

from runwright.clock import now
from runwright.concurrency import wait_until_set
from runwright.runs import lifecycle
from runwright.runs.records import Run
from runwright.store.notifications import notify
from runwright.store.tables.approvals import approvals
from runwright.store.tables.runs import runs
from runwright.work import WorkContext, awake_seconds

SHORTEST_HOLD = 0.1
"""The least time before a run is suspended, so that concurrent calls can all ask first."""
SLEEP_CHECK_SECONDS = 1

_ANSWERED = select(runs.c.id).where(
    runs.c.status == "waiting",
    lifecycle.has_answer(bindparam("at", type_=approvals.c.expires_at.type)),
)


def answered_runs(connection: Connection) -> list[str]:
    """Lists the suspended runs that have an answer."""
    return list(connection.scalars(_ANSWERED, {"at": now()}))


def describe(connection: Connection, run_id: str) -> str:
    """Says which calls a run needs approved."""
    pending = (approvals.c.run_id == run_id, approvals.c.state == "pending")
    rows = connection.execute(select(*approvals.c["server", "tool"]).where(*pending)).all()
    names = sorted({f"{row.server}.{row.tool}" for row in rows})
    count = f"{len(rows)} calls of " if len(rows) > 1 else ""
    return f"Approval of {count}{', '.join(names)[:300] or 'a call'}."


def resume(connection: Connection, run_id: str) -> Run | None:
    """Queues a run again and returns it, if it is still suspended."""
    run = lifecycle.load(connection, run_id, lock=True)
    return lifecycle.requeue(connection, run) if run and run.status == "waiting" else None


def suspend(connection: Connection, run: Run, seconds_left: float) -> Run | None:
    """Suspends a run. If an answer has come meanwhile, queues the run again and returns it."""
    lifecycle.touch(connection, run, seconds_left=seconds_left, claimed_at=None)
    return lifecycle.suspend(connection, run)


def _note_wait(connection: Connection, run: Run, seconds_left: float, reason: str | None) -> None:
    """Stops the stored clock, so that the wait costs no time even if the process dies in it."""
    lifecycle.touch(connection, run, seconds_left=seconds_left, claimed_at=None, waiting_for=reason)
    lifecycle.add_event(connection, run.id, run.user, "waiting", reason or "Waiting for approval")
    notify(connection, lifecycle.status_topic(run.id))


def _note_answer(connection: Connection, run: Run, seconds_left: float) -> None:
    lifecycle.touch(connection, run, seconds_left=seconds_left, claimed_at=now(), waiting_for=None)
    lifecycle.add_event(connection, run.id, run.user, "answered", "The wait is over")
    notify(connection, lifecycle.status_topic(run.id))


class AttemptWaits:
    """Records an attempt's waits for approval in the stored run, and says when to suspend it."""

    def __init__(self, run: Run, work: WorkContext, write: Callable[..., Awaitable[Any]]) -> None:
        self.changed = asyncio.Event()
        self._run = run
        self._work = work
        self._write = write
        self._deadline = work.clock() + run.seconds_left
        self._lag = now().timestamp() - work.clock()
        work.listeners.append(self.changed.set)

    @property
    def _slept(self) -> float:
        """The seconds that the stored clock has counted, and the work's own has not."""
        return now().timestamp() - self._work.clock() - self._lag

    def seconds_to_store(self) -> float:
        """Returns the seconds that the run has left. The caller sets the stored clock by them."""
        self._lag += self._slept
        return self._deadline - self._work.clock()

    async def watch(self, task: asyncio.Task[Any], hold: Callable[[], float | None]) -> bool:
        """Returns False when `task` ends, or True once it has waited for `hold()` seconds."""
        work, run, noted = self._work, self._run, None
        task.add_done_callback(lambda _: self.changed.set())
        while not task.done():
            self.changed.clear()
            if work.is_waiting and noted != (work.waits_for or ""):
                noted = work.waits_for or ""
                await self._write(_note_wait, run, self.seconds_to_store(), work.waits_for)
            elif not work.is_waiting and noted is not None:
                noted = None
                await self._write(_note_answer, run, self.seconds_to_store())
            elif not work.is_waiting and self._slept > SLEEP_CHECK_SECONDS:
                times = {"seconds_left": self.seconds_to_store(), "claimed_at": now()}
                await self._write(lifecycle.touch, run, **times)
            else:
                left: float | None = None if work.is_waiting else SLEEP_CHECK_SECONDS
                may_suspend = work.is_waiting and not work.is_pinned and not run.ancestors
                if may_suspend and (seconds := hold()) is not None:
                    left = work.waiting_since + max(seconds, SHORTEST_HOLD) - awake_seconds()
                    if left <= 0:
                        return True
                await wait_until_set(self.changed, left)
        return False
