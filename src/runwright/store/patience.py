"""Writes that outlast a restart of the database."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from runwright.errors import Unavailable
from runwright.store.database import Database
from runwright.store.quick import QuickDatabase

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE_SECONDS = 60
PAUSE_SECONDS = 0.5

logger = logging.getLogger(__name__)


class DatabaseDown(Unavailable):
    """Work in progress could not be recorded. It can be taken up again later."""


async def write_patiently(
    db: Database | QuickDatabase,
    change: Callable[Concatenate[Connection, P], T],
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """`change` must be safe to repeat: a commit can succeed while its answer is lost."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return await db.write(change, *args, **kwargs)
        except Unavailable as error:
            task = asyncio.current_task()
            # SQLite has no server to come back, and a cancelled task must not linger.
            if db.is_sqlite or time.monotonic() > deadline or (task and task.cancelling()):
                raise DatabaseDown(str(error)) from error
            logger.warning("Waiting for the database: %s", error)
        await asyncio.sleep(PAUSE_SECONDS)
