"""Tells of a full disk or a failing database. It can't use the outbox, which needs both."""

import asyncio
import contextlib
import fcntl
import logging
import os
from datetime import datetime, timedelta
from pathlib import Path

from runwright.alerts.channels import AlertChannel, NotDelivered, notification
from runwright.alerts.records import Cause
from runwright.clock import now

PATIENCE = timedelta(seconds=15)
"""How long storage must have failed before a person is told. A restart of Postgres is shorter."""
REMINDER = timedelta(days=1)
RECOVERY = "runwright can store its work again"

logger = logging.getLogger(__name__)


class StorageOutage:
    """Tells of one outage and its end. Of a home's processes, only the one with the lock sends."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "processes"  # A full disk may have no room for a new file.
        self._began: datetime | None = None
        self._lock: int | None = None
        self._told: dict[str, datetime] = {}
        """When each channel was last told, until it has also heard of the recovery."""

    @property
    def is_open(self) -> bool:
        return self._began is not None

    async def note(self, cause: Cause | None, channels: list[AlertChannel]) -> None:
        """Sends what is due: the failure, its daily reminder, or with no `cause` the recovery."""
        if cause and self._began is None:
            self._began = now()
            logger.warning("Incident: %s. %s %s", cause.title, cause.detail, cause.fix)
        elif self._began and cause is None:
            self.close()
            logger.info("Incident closed: %s.", RECOVERY)
        if self._began is None or (abs(now() - self._began) >= PATIENCE and self._is_ours()):
            await asyncio.gather(*(self._tell(each, cause) for each in channels))

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._began = self._lock = None

    async def _tell(self, channel: AlertChannel, cause: Cause | None) -> None:
        last = self._told.get(channel.id)
        with contextlib.suppress(NotDelivered):  # The next check tries again.
            if cause and (last is None or abs(now() - last) >= REMINDER):
                body = f"{cause.detail}\n{cause.fix}"
                await channel.send(notification("failure", cause.title, body, "/"))
                self._told[channel.id] = now()
            elif last and cause is None:
                await channel.send(notification("success", RECOVERY, "Jobs go on.", "/"))
                del self._told[channel.id]

    def _is_ours(self) -> bool:
        try:
            if self._lock is None:
                self._lock = os.open(self._folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True
