"""Sends the outbox's messages to this process's channels, each channel in a task of its own."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import datetime

from runwright.alerts import outbox
from runwright.alerts.channels import AlertChannel, NotDelivered
from runwright.alerts.records import StoredRow
from runwright.clock import now
from runwright.concurrency import TaskSet
from runwright.store.database import Database
from runwright.store.presence import Presence

LONGEST_PAUSE_SECONDS = 300
FAILURES_IN_ORDER = 5
"""After so many failures a message no longer holds up later ones: it may be what is refused."""

logger = logging.getLogger(__name__)


class Courier:
    def __init__(self, db: Database, presence: Presence) -> None:
        self.turn_ended = asyncio.Event()
        """Is set when a channel that was busy can be looked at again."""
        self._db = db
        self._presence = presence
        self._has_begun = False
        self._tasks = TaskSet()
        self._busy: set[str] = set()
        self._delivered: set[int] = set()
        """The messages that went out, while the database has yet to store that."""

    async def start_due(
        self, channels: Sequence[AlertChannel], *, is_serving: bool = False
    ) -> datetime | None:
        """Starts to send where that is due, and returns when the next pause ends.

        A serving process that has just started tries every channel at once.
        """
        ignores_pauses, self._has_begun = is_serving and not self._has_begun, True
        idle = {each.id: each for each in channels if each.id not in self._busy}
        rows = await self._db.read(outbox.with_work, list(idle)) if idle else []
        free = await self._presence.abandoned(
            {row.id: row.process for row in rows}, lambda _channel: False
        )
        later = []
        for row in rows:
            # A pause that is longer than any can be was set before the clock was corrected.
            is_paused = row.due_at and now() < row.due_at <= now() + outbox.LONGEST_PAUSE
            if is_paused and not ignores_pauses:
                later.append(row.due_at)
            elif (row.process is None or row.id in free) and row.id not in self._busy:
                self._busy.add(row.id)
                self._tasks.start(self._take_turn(idle[row.id], row))
        return min(later, default=None)

    async def finish(self, channels: Sequence[AlertChannel]) -> None:
        """Sends what is due, and waits for that."""
        await self._tasks.wait()
        await self.start_due(channels)
        await self._tasks.wait()

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def _take_turn(self, channel: AlertChannel, row: StoredRow) -> None:
        """Sends a channel's messages in order. If this raises, the channel is found abandoned."""
        try:
            messages = await self._db.write(outbox.claim, row, await self._presence.announce())
            failure = await self._send_in_order(channel, messages)
            if failure and str(failure) != row.problem:
                logger.warning("%s %s. Its messages are kept.", channel.name, failure)
            if messages:
                pause = min(2 ** min(row.failures, 10), LONGEST_PAUSE_SECONDS)
                ending = (str(failure), max(pause, failure.wait)) if failure else (None, 0)
                await self._db.write(outbox.release, row.id, *ending)
        finally:
            self._busy.discard(row.id)
        self.turn_ended.set()

    async def _send_in_order(
        self, channel: AlertChannel, messages: Sequence[StoredRow]
    ) -> NotDelivered | None:
        """Returns the failure at which it has stopped, if any."""
        failure, passed = None, []
        for message in messages:
            if failure := await self._send(channel, message):
                if message.failures < FAILURES_IN_ORDER or failure.wait:
                    break
                passed.append(message)
        if failure is None:  # The channel takes others, so these get one last try.
            for message in passed:
                await self._send(channel, message, is_last_try=True)
        return failure

    async def _send(
        self, channel: AlertChannel, message: StoredRow, *, is_last_try: bool = False
    ) -> NotDelivered | None:
        """Sends one message and stores how that ended. Returns the error if it must be retried."""
        try:
            if message.id not in self._delivered:
                await channel.send(message.message)
        except NotDelivered as error:
            if not (error.is_final or is_last_try):
                await self._db.write(outbox.mark, message.id, is_sent=False)
                return error
            logger.warning("%s %s, so it didn't get a message. Check it.", channel.name, error)
        self._delivered.add(message.id)
        await self._db.write(outbox.mark, message.id, is_sent=True)
        self._delivered.discard(message.id)
        return None
