"""The journal of tool calls: who called what, when, and with what outcome.

A write's entry is on disk before the write is sent, so it counts as `unknown` after a crash or a
power cut.
"""

import asyncio
import contextlib
import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, case, select

from runwright.clock import now
from runwright.concurrency import wait_until_set
from runwright.errors import DatabaseDown, RunwrightError, check_page_limit
from runwright.gate.effect import Consent, Effect, Stage
from runwright.gate.redaction import Redactor, redact_approvals
from runwright.gate.results import Outcome, ToolResult, is_in_doubt, is_raw_reply
from runwright.json_values import OMIT_IF_NONE, FrozenModel, JsonObject
from runwright.settings.group import MIB
from runwright.store.database import Database, replacing_insert
from runwright.store.durability import sync_on_commit
from runwright.store.tables.approvals import approvals
from runwright.store.tables.tools import tool_calls
from runwright.unicode import without_surrogates

MAX_NAME_LENGTH = 200
MAX_PAGE = 100_000
LONGEST_REASON = 500
LARGEST_KEPT_REPLY = 2 * MIB
NOT_KEPT = "The reply was too large to keep, so its data is missing here."
BATCH_SECONDS = 0.02
"""How long rows gather for one transaction, which costs more than a quick call does."""
READS_BATCH_SECONDS = 0.1
"""How long they gather while all are of reads."""
CLOSE_SECONDS = 5
NO_CONSENT = Consent()

Fence = Callable[[Connection], object]
"""Runs in an entry's transaction, and raises to keep the effect from being sent."""

logger = logging.getLogger(__name__)


class CallRecord(FrozenModel):
    """A journal entry, as the record of calls shows it to users."""

    server: str
    tool: str
    started_at: datetime
    duration_ms: float | None
    """None while the call is in progress, or if this process died during it."""
    outcome: Outcome
    error_code: str | None = OMIT_IF_NONE
    error: str | None = OMIT_IF_NONE
    """The start of the reason for a failure, without credentials."""
    run_id: str | None = OMIT_IF_NONE
    status: int | None = OMIT_IF_NONE
    """The status code of an HTTP request."""
    approval_id: str | None = OMIT_IF_NONE
    """The approval that holds the call's arguments and the person's answer."""
    approved_by: str | None = OMIT_IF_NONE
    approved_via: str | None = OMIT_IF_NONE
    """How the answer was given, such as `page`, `command` or `rule ID`."""


class Journal:
    """One user's journal. Unlike `RunJournal`, it sends a call even if it repeats another."""

    def __init__(self, db: Database, user: str, keep: timedelta, redact: Redactor) -> None:
        self.db = db
        self.user = user
        self._keep = keep
        self.redact = redact
        self._unwritten: dict[str, JsonObject] = {}
        self._writing = asyncio.Lock()
        self._is_urgent = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    async def record(self, effect: Effect, send: Stage) -> ToolResult:
        row = self.new_row(effect)
        if effect.may_write or effect.consent:
            try:
                await self.enter(row, effect)
            except DatabaseDown as error:
                return effect.refused(DatabaseDown(f"The call can't be recorded. {error}"))
            except RunwrightError as error:
                return effect.refused(error)
        else:  # A call that can't write need not wait for the database.
            self.store_later(row)
        outcome, started = "unknown", time.perf_counter()
        try:
            result = await send(effect)
            outcome, row = result["outcome"], row | code_columns(result)
            # Our own refusal of bad arguments would quote them, and they are not recorded.
            if result["error"] and result["error_code"] != "invalid_input":
                reason = self.redact(result["error"][: 10 * LONGEST_REASON])
                row["detail"] = {"error": reason[:LONGEST_REASON]}
            if effect.carried and effect.may_write:
                await self.finish(
                    row | ending_columns(outcome, started), effect, within_limit(result)
                )
            return result
        finally:
            self.store_later(row | ending_columns(outcome, started))

    async def latest(self, limit: int, before: datetime | None) -> list[CallRecord]:
        check_page_limit(limit, MAX_PAGE)
        await self._write_unwritten()
        started_at = tool_calls.c.started_at
        wanted = (tool_calls.c.owner == self.user) & tool_calls.c.repeats.is_(None)
        wanted &= started_at >= now() - self._keep
        if before:
            wanted &= started_at < before
        return [*(await self.db.read(read_calls, wanted, limit)).values()]

    async def aclose(self) -> None:
        """Waits briefly for unwritten rows to be stored, and then gives them up."""
        if self._writer:
            self._is_urgent.set()
            await asyncio.wait([self._writer], timeout=CLOSE_SECONDS)
            self._writer.cancel()

    def new_row(self, effect: Effect) -> JsonObject:
        consent = effect.consent or NO_CONSENT
        return dict.fromkeys(tool_calls.c.keys()) | {
            "id": uuid.uuid4().hex,
            "owner": self.user,
            "server": effect.server[:MAX_NAME_LENGTH],
            "tool": effect.tool[:MAX_NAME_LENGTH],
            "read_only": effect.read_only,
            "started_at": now(),
            "outcome": "refused" if effect.refusal else "unknown",
            "approval_id": consent.approval_id,
            "approved_by": consent.approved_by,
            "approved_via": consent.via,
        }

    async def enter(self, row: JsonObject, effect: Effect, fence: Fence | None = None) -> None:
        """Stores a call's entry, and uses up its approval in the same transaction.

        For a write, this returns once the entry is on disk, along with the run and tick before it.
        """

        def enter(connection: Connection) -> None:
            if fence:
                fence(connection)
            if effect.consent and effect.consent.approval_id:
                from runwright.gate.approvals.storage import use

                use(connection, effect.consent, row["id"])
                used = approvals.c.id == effect.consent.approval_id
                redact_approvals(connection, used, self.redact)
            self._put(connection, [row])
            if effect.carried and effect.target and effect.may_write and not row["repeats"]:
                target = replace(effect.target, arguments=self.redact(effect.target.arguments))
                shown = replace(effect, target=target)
                effect.carried.enter(connection, row["id"], shown, row["run_id"])
            if effect.may_write:
                sync_on_commit(connection)

        await self.db.retrying(self.db.write)(enter)

    async def finish(self, row: JsonObject, effect: Effect, result: ToolResult) -> None:
        """Stores how a call ended, before the code can act on its result."""
        carried = effect.carried if effect.may_write and not row["repeats"] else None

        def finish(connection: Connection) -> None:
            self._put(connection, [row])
            if carried:
                carried.store_result(connection, row["id"], result)

        with _logging_outage(1):
            await self.db.retrying(self.db.write)(finish)
            if carried and is_in_doubt(result):
                await carried.note_unknown(row["id"], effect)

    def store_later(self, row: JsonObject) -> None:
        self._unwritten[row["id"]] = row
        if not row["read_only"]:
            self._is_urgent.set()
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._keep_writing())

    async def _keep_writing(self) -> None:
        while self._unwritten:
            await wait_until_set(self._is_urgent, READS_BATCH_SECONDS)
            self._is_urgent.clear()
            await self._write_unwritten()
            await asyncio.sleep(BATCH_SECONDS)

    async def _write_unwritten(self) -> None:
        async with self._writing:
            rows, self._unwritten = list(self._unwritten.values()), {}
            if rows:
                with _logging_outage(len(rows)):
                    await self.db.retrying(self.db.write)(self._put, rows)

    def _put(self, connection: Connection, rows: list[JsonObject]) -> None:
        encoded = [
            row | {name: json.dumps(row[name]) for name in ("detail", "result") if row[name]}
            for row in rows
        ]
        connection.execute(replacing_insert(connection.dialect.name, tool_calls), encoded)


def read_calls(
    connection: Connection, which: ColumnElement[bool], limit: int | None = None
) -> dict[str, CallRecord]:
    """Reads calls for the record, by their ids. With a limit, those are the newest, in order."""
    columns = (tool_calls.c[name] for name in CallRecord.model_fields if name != "error")
    of_failure = case((tool_calls.c.outcome != "ok", tool_calls.c.detail)).label("detail")
    query = select(tool_calls.c.id, *columns, of_failure).where(which)
    if limit:
        query = query.order_by(tool_calls.c.started_at.desc()).limit(limit)
    calls = {}
    for row in connection.execute(query):
        error = json.loads(row.detail or "{}").get("error")
        reason = error and without_surrogates(error[:LONGEST_REASON])
        calls[row.id] = CallRecord(**row._asdict(), error=reason)
    return calls


def within_limit(result: ToolResult) -> ToolResult:
    """Returns a write's result for storing. One that is too large keeps only how it ended."""
    if len(json.dumps(result)) <= LARGEST_KEPT_REPLY:
        return result
    cut = result.copy()
    cut.pop("parts", None)
    cut["data"] = result["data"] | {"body": None} if is_raw_reply(result) else None
    cut["error"] = result["error"] and result["error"][:10_000]
    cut["content"], cut["logs"] = [], [NOT_KEPT]
    return cut


@contextlib.contextmanager
def _logging_outage(calls: int) -> Iterator[None]:
    """Only logs that the database is down, so that a call that ran keeps its result."""
    try:
        yield
    except DatabaseDown as error:
        logger.warning("The outcomes of %d tool calls weren't stored. %s", calls, error)


def code_columns(result: ToolResult) -> JsonObject:
    return {"error_code": result.get("error_code"), "status": result.get("status")}


def ending_columns(outcome: str, started: float) -> JsonObject:
    return {"outcome": outcome, "duration_ms": round((time.perf_counter() - started) * 1000, 3)}
