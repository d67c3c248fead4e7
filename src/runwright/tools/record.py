"""The record of calls: who called which tool, when, and how it went. It holds no arguments."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Awaitable
from datetime import datetime, timedelta

from sqlalchemy import Connection, delete, select

from runwright.errors import InvalidInput, Unavailable
from runwright.store.database import Database, upsert
from runwright.store.schema import now
from runwright.store.tables.tools import tool_calls
from runwright.tools.results import CallRecord, ToolResult
from runwright.tools.source import JsonObject

WRITE_DELAY_SECONDS = 0.1
"""A transaction costs more than a quick call, so the calls of this long share one."""
MAX_NAME_LENGTH = 200
MAX_PAGE = 100_000

logger = logging.getLogger(__name__)


class CallLog:
    def __init__(self, db: Database, keep: timedelta) -> None:
        self._db = db
        self._keep = keep
        self._unwritten: dict[str, JsonObject] = {}
        self._writing = asyncio.Lock()
        self._writer: asyncio.Task[None] | None = None

    async def recorded(
        self, user: str, server: str, tool: str, call: Awaitable[ToolResult]
    ) -> ToolResult:
        """A call counts as `unknown` until it ends, so a crash or a cancellation leaves it so."""
        row: JsonObject = {
            "id": uuid.uuid4().hex,
            "owner": user,
            "server": server[:MAX_NAME_LENGTH],
            "tool": tool[:MAX_NAME_LENGTH],
            "started_at": now(),
            "duration_ms": None,
            "outcome": "unknown",
        }
        self._note(row)
        started = time.perf_counter()
        try:
            result = await call
            row = row | {"outcome": result["outcome"]}
            return result
        finally:
            self._note(row | {"duration_ms": round((time.perf_counter() - started) * 1000, 3)})

    async def latest(self, user: str, limit: int, before: datetime | None) -> list[CallRecord]:
        if not 1 <= limit <= MAX_PAGE:
            raise InvalidInput(f"Give a limit from 1 to {MAX_PAGE:,}.")
        await self._write()
        query = (
            select(*(tool_calls.c[name] for name in CallRecord.model_fields))
            .where(tool_calls.c.owner == user)
            .order_by(tool_calls.c.started_at.desc())
            .limit(limit)
        )
        if before:
            query = query.where(tool_calls.c.started_at < before)
        rows = await self._db.read(lambda connection: connection.execute(query).all())
        return [CallRecord(**row._asdict()) for row in rows]

    async def aclose(self) -> None:
        await self._write()
        if self._writer:
            self._writer.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._writer

    def _note(self, row: JsonObject) -> None:
        self._unwritten[row["id"]] = row
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._keep_writing())

    async def _keep_writing(self) -> None:
        while self._unwritten:
            await asyncio.sleep(WRITE_DELAY_SECONDS)
            if not await self._write():
                return

    async def _write(self) -> bool:
        async with self._writing:
            rows, self._unwritten = self._unwritten, {}
            try:
                if rows:
                    await self._db.write(self._store, list(rows.values()))
            except Unavailable as error:
                logger.warning("The record of %d tool calls must wait. %s", len(rows), error)
                self._unwritten = rows | self._unwritten
                return False
            return True

    def _store(self, connection: Connection, rows: list[JsonObject]) -> None:
        insert = upsert(connection, tool_calls)
        ending = {name: insert.excluded[name] for name in ("duration_ms", "outcome")}
        connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=ending), rows)
        connection.execute(
            delete(tool_calls).where(
                tool_calls.c.owner.in_({row["owner"] for row in rows}),
                tool_calls.c.started_at < now() - self._keep,
            )
        )
