"""The journal of tool calls: who called what, when, and with what outcome.

A write's entry is on disk before the write is sent, so it counts as `unknown` after a crash or a
power cut. A run's entries also hold what is needed to answer a call again without sending it.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import ColumnElement, Connection, bindparam, case, delete, select

from runwright.clock import now
from runwright.errors import DatabaseDown, RunwrightError, check_page_limit
from runwright.gate.effect import Consent, Effect, Stage
from runwright.gate.redaction import Redactor, redact_approvals
from runwright.gate.results import (
    Outcome,
    ToolResult,
    is_in_doubt,
    is_raw_reply,
    no_answer,
    result_for,
)
from runwright.json_values import OMIT_IF_NONE, FrozenModel, JsonObject
from runwright.settings.group import MIB
from runwright.store.database import Database, replacing_insert
from runwright.store.durability import sync_on_commit
from runwright.store.tables.approvals import approvals
from runwright.store.tables.tools import carried_writes, tool_calls
from runwright.unicode import without_surrogates

MAX_NAME_LENGTH = 200
MAX_PAGE = 100_000
LONGEST_REASON = 500
LARGEST_KEPT_REPLY = 2 * MIB
MOST_KEPT_READS = 32 * MIB
"""The bytes of reads that one attempt at a run stores. A replay makes the other reads anew."""
NOT_KEPT = "The reply was too large to keep, so its data is missing here."
BATCH_SECONDS = 0.02
"""How long rows gather for one transaction, which costs more than a quick call does."""
READS_BATCH_SECONDS = 0.1
"""How long they gather while all are of reads."""
CLOSE_SECONDS = 5
NO_CONSENT = Consent()

Fence = Callable[[Connection], object]
"""Runs in an entry's transaction, and raises to keep the effect from being sent."""
Shorten = Callable[[object], object]
"""Makes arguments or an error small enough to store."""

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
            outcome, row = result["outcome"], row | _codes(result)
            # Our own refusal of bad arguments would quote them, and they are not recorded.
            if result["error"] and result["error_code"] != "invalid_input":
                reason = self.redact(result["error"][: 10 * LONGEST_REASON])
                row["detail"] = {"error": reason[:LONGEST_REASON]}
            if effect.carried and effect.may_write:
                await self.finish(row | _ending(outcome, started), effect, _within_limit(result))
            return result
        finally:
            self.store_later(row | _ending(outcome, started))

    async def latest(self, limit: int, before: datetime | None) -> list[CallRecord]:
        check_page_limit(limit, MAX_PAGE)
        await self._write_unwritten()
        started_at = tool_calls.c.started_at
        wanted = (tool_calls.c.owner == self.user) & tool_calls.c.repeats.is_(None)
        wanted &= started_at >= now() - self._keep
        if before:
            wanted &= started_at < before
        return [*(await self.db.read(read_calls, wanted, limit)).values()]

    async def of_runs(
        self, run_ids: Sequence[str], *, shorten: Shorten, fence: Fence | None = None
    ) -> "RunJournal":
        """Loads the journal of the last of `run_ids`, a run that continues the others."""
        entries = await self.db.retrying(self.db.read)(read_entries, self.user, run_ids)
        return RunJournal(self, run_ids[-1], entries, fence, shorten)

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
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(READS_BATCH_SECONDS):
                    await self._is_urgent.wait()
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


class JournalEntry(BaseModel):
    """A call that a run made."""

    model_config = ConfigDict(defer_build=True)

    number: int
    step: str
    provider: str
    tool: str
    arguments: Any
    """The arguments, redacted, and shortened if they are large."""
    fingerprint: str
    read_only: bool
    outcome: Outcome = "unknown"
    error: str | None = None
    repeats: int | None = None
    """The number of the earlier call that answered this one. Nothing was sent."""
    run_id: str = Field("", exclude=True)
    finished: tuple[int, int] = Field((0, 0), exclude=True)
    """How many of the run's calls had finished when it began, and when it had finished itself."""

    @property
    def name(self) -> str:
        return f"{self.provider}.{self.tool}"

    @property
    def may_have_acted(self) -> bool:
        return not self.read_only and self.outcome in ("ok", "unknown")

    @property
    def original(self) -> int:
        """The number of the call that was really sent."""
        return self.repeats or self.number


class RunJournal:
    """A run's part of the journal, which keeps a write from being sent twice by accident.

    - A write whose outcome is unknown is never sent again.
    - The writes that succeeded in a step that then failed answer the same calls of its retry.
    """

    def __init__(
        self,
        journal: Journal,
        run_id: str,
        entries: list[JournalEntry],
        fence: Fence | None,
        shorten: Shorten,
    ) -> None:
        self.entries = entries
        self._journal = journal
        self.run_id = run_id
        self._fence = fence
        self._shorten = shorten
        self._room_for_reads = MOST_KEPT_READS
        self._numbers = itertools.count(entries[-1].number + 1 if entries else 1)
        self._finished = max((entry.finished[1] for entry in entries), default=0)
        self._by_number = {entry.number: entry for entry in entries}
        self._in_doubt: dict[str, JournalEntry] = {}
        """By fingerprint. A call in flight isn't in doubt, as code may make two equal ones."""
        self._reused = {(each.step, each.repeats) for each in entries if each.run_id == run_id}
        self._reusable: dict[str, list[JournalEntry]] = {}
        for entry in entries:
            self._note_if_in_doubt(entry)

    def entries_of(self, step: str, run_id: str | None = None) -> list[JournalEntry]:
        wanted = (run_id or self.run_id, step)
        return [entry for entry in self.entries if (entry.run_id, entry.step) == wanted]

    def would_repeat(self, step: str, effect: Effect) -> bool:
        """Says whether `record` would answer the effect from an earlier call, and not send it."""
        return effect.may_write and self._earlier(step, effect) is not None

    async def record(
        self, step: str, effect: Effect, send: Stage, *, keep_reads: bool = False
    ) -> ToolResult:
        """Enters an effect, sends it unless it repeats an earlier write, and stores its outcome.

        If the entry can't be stored or the fence raises, this raises and sends nothing. The result
        of a write is always stored, and that of a read only with `keep_reads`.
        """
        entry, row = self._new_entry(step, effect), self._journal.new_row(effect)
        if effect.may_write and (earlier := self._earlier(step, effect)):
            entry.repeats, entry.outcome = earlier.original, earlier.outcome
            self._reused.add((step, entry.repeats))
        self.entries.append(entry)
        self._by_number[entry.number], began_after = entry, self._finished
        try:
            # A denied call gets its result in the same row, where a replay finds it.
            known = {"result": await send(effect)} if effect.refusal and effect.target else {}
            await self._journal.enter(row | _columns(entry) | known, effect, self._fence)
        except Exception:
            self.entries.remove(entry)
            self._reused.discard((step, entry.repeats))
            raise
        started = time.perf_counter()
        try:
            result = await (self._repeat(entry) if entry.repeats else send(effect))
        except BaseException:
            self._note_if_in_doubt(entry)
            self._journal.store_later(row | _columns(entry) | _ending(entry.outcome, started))
            raise
        self._finished += 1
        entry.outcome, entry.finished = result["outcome"], (began_after, self._finished)
        entry.error = result["error"] and str(self._shown(result["error"]))
        self._note_if_in_doubt(entry)
        row |= _columns(entry) | _ending(entry.outcome, started)
        kept = _within_limit(result) if effect.may_write else result
        is_kept = not entry.repeats and (
            effect.may_write or (keep_reads and self._has_room(result))
        )
        row |= {"result": kept if is_kept else None} | _codes(result)
        await self._journal.finish(row, effect, kept)
        return result

    async def result_of(self, entry: JournalEntry) -> ToolResult:
        """Returns a write's stored result, or an `unknown` result if none was stored."""
        stored = await self._stored_result(self._by_number[entry.original])
        cause = "the call went out, and no answer was recorded."
        return stored or result_for(entry.provider, entry.tool, {}, no_answer(cause), "no_answer")

    async def replayed_result(self, entry: JournalEntry) -> ToolResult | None:
        """Returns the result that the code got, or None for a read whose result wasn't kept."""
        if entry.repeats:
            return await self._repeat(entry)
        return await (self._stored_result(entry) if entry.read_only else self.result_of(entry))

    def end_step(self, step: str, *, ok: bool, run_id: str | None = None) -> None:
        """Updates which successful writes may answer the calls of a retry.

        Call it for each step in order, including the steps that ended before a restart.
        """
        made = self.entries_of(step, run_id)
        writes = [entry for entry in made if not entry.read_only and entry.outcome != "refused"]
        if not writes:
            return
        done = [entry for entry in writes if entry.outcome == "ok"]
        reused = {entry.repeats for entry in done if entry.repeats}
        # A step that wrote and repeated nothing was no retry, so nothing older is reusable.
        older = itertools.chain(*self._reusable.values()) if reused or not done else ()
        reusable = [] if ok else done + [each for each in older if each.original not in reused]
        self._reusable = {}
        for entry in reusable:
            self._reusable.setdefault(entry.fingerprint, []).append(entry)

    def _shown(self, value: object) -> object:
        return self._shorten(self._journal.redact(value))

    def _has_room(self, read: ToolResult) -> bool:
        """Says whether a read's result is within the limits, and if so counts it against them."""
        if (size := len(json.dumps(read))) > min(LARGEST_KEPT_REPLY, self._room_for_reads):
            return False
        self._room_for_reads -= size
        return True

    def _earlier(self, step: str, effect: Effect) -> JournalEntry | None:
        if not (self._reusable or self._in_doubt):
            return None
        alike = self._reusable.get(wanted := effect.fingerprint, ())
        unused = (each for each in alike if (step, each.original) not in self._reused)
        return next(unused, self._in_doubt.get(wanted))

    def _note_if_in_doubt(self, entry: JournalEntry) -> None:
        if entry.outcome == "unknown" and not entry.read_only:
            self._in_doubt.setdefault(entry.fingerprint, entry)

    async def _stored_result(self, entry: JournalEntry) -> ToolResult | None:
        db = self._journal.db
        query = select(tool_calls.c.result).filter_by(run_id=entry.run_id, number=entry.number)
        text: str | None = await db.retrying(db.read)(lambda connection: connection.scalar(query))
        result: ToolResult | None = json.loads(text or "null")
        return result

    async def _repeat(self, entry: JournalEntry) -> ToolResult:
        result = await self.result_of(entry)
        result["logs"] = [f"Not sent again: this is the outcome of call {entry.repeats}."]
        return result

    def _new_entry(self, step: str, effect: Effect) -> JournalEntry:
        edited = effect.consent.edited if effect.consent else None
        return JournalEntry(
            number=next(self._numbers),
            step=step,
            provider=effect.server[:MAX_NAME_LENGTH],
            tool=effect.tool[:MAX_NAME_LENGTH],
            arguments=self._shown(effect.arguments if edited is None else edited),
            fingerprint=effect.fingerprint if effect.target else "",
            read_only=effect.read_only,
            outcome="refused" if effect.refusal else "unknown",
            run_id=self.run_id,
        )


_ENTRIES = (
    select(
        *tool_calls.c["run_id", "number", "tool", "read_only", "outcome", "repeats", "detail"],
        tool_calls.c.server.label("provider"),
    )
    .where(tool_calls.c.owner == bindparam("user"))
    .where(tool_calls.c.run_id.in_(bindparam("runs", expanding=True)))
    .order_by(tool_calls.c.number)
)


_ANY_WRITE = (
    select(tool_calls.c.id)
    .where(tool_calls.c.run_id == bindparam("run"), ~tool_calls.c.read_only)
    .limit(1)
)

_DROP_CARRIED = delete(carried_writes).where(
    carried_writes.c.run_id == bindparam("run"), carried_writes.c.job.like(bindparam("its_steps"))
)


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


def read_entries(connection: Connection, user: str, run_ids: Sequence[str]) -> list[JournalEntry]:
    """Reads the runs' entries in order. A run that continues others continues their numbers."""
    rows = connection.execute(_ENTRIES, {"user": user, "runs": run_ids})
    return [JournalEntry(**row._asdict(), **json.loads(row.detail)) for row in rows]


def close_journal(connection: Connection, run_id: str) -> bool:
    """Drops the writes that an ended run carried for its own replay. Says whether it wrote.

    If it did, its end goes to disk. A power cut would otherwise bring the run back without its
    last outcome and its state.
    """
    if not connection.scalar(_ANY_WRITE, {"run": run_id}):
        return False
    connection.execute(_DROP_CARRIED, {"run": run_id, "its_steps": f"{run_id}/%"})
    sync_on_commit(connection)
    return True


def _within_limit(result: ToolResult) -> ToolResult:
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


def _columns(entry: JournalEntry) -> JsonObject:
    names = ("step", "arguments", "fingerprint", "error", "finished")
    detail = {name: getattr(entry, name) for name in names}
    place = {"run_id": entry.run_id, "number": entry.number}
    return place | {"outcome": entry.outcome, "repeats": entry.repeats, "detail": detail}


def _codes(result: ToolResult) -> JsonObject:
    return {"error_code": result.get("error_code"), "status": result.get("status")}


def _ending(outcome: str, started: float) -> JsonObject:
    return {"outcome": outcome, "duration_ms": round((time.perf_counter() - started) * 1000, 3)}
