"""A run's entries in the journal, which can answer a call again without sending it."""

import itertools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection, bindparam, delete, select

from runwright.gate.effect import Effect, Stage
from runwright.gate.journal import (
    LARGEST_KEPT_REPLY,
    MAX_NAME_LENGTH,
    Fence,
    Journal,
    code_columns,
    ending_columns,
    within_limit,
)
from runwright.gate.results import Outcome, ToolResult, no_answer, result_for
from runwright.json_values import JsonObject
from runwright.settings.group import MIB
from runwright.store.durability import sync_on_commit
from runwright.store.tables.tools import carried_writes, tool_calls
from runwright.work import current_part

MOST_KEPT_READS = 32 * MIB
"""The bytes of reads that one attempt at a run stores. A replay makes the other reads anew."""

Shorten = Callable[[object], object]
"""Makes arguments or an error small enough to store."""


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
    part: str = Field("", exclude=True)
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

    @classmethod
    async def load(
        cls, journal: Journal, run_ids: Sequence[str], shorten: Shorten, fence: Fence | None = None
    ) -> Self:
        """Loads the journal of the last of `run_ids`, a run that continues the others."""
        db, entries = journal.db, []
        # A new run has no entry, and a look-up is quicker than a read.
        if len(run_ids) > 1 or await db.retrying(db.look_up)(_has_entries, run_ids[0]):
            entries = await db.retrying(db.read)(read_entries, journal.user, run_ids)
        return cls(journal, run_ids[-1], entries, fence, shorten)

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
            self._journal.store_later(
                row | _columns(entry) | ending_columns(entry.outcome, started)
            )
            raise
        self._finished += 1
        entry.outcome, entry.finished = result["outcome"], (began_after, self._finished)
        entry.error = result["error"] and str(self._shown(result["error"]))
        self._note_if_in_doubt(entry)
        row |= _columns(entry) | ending_columns(entry.outcome, started)
        kept = within_limit(result) if effect.may_write else result
        is_kept = not entry.repeats and (
            effect.may_write or (keep_reads and self._has_room(result))
        )
        row |= {"result": kept if is_kept else None} | code_columns(result)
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
            part=current_part(),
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


_ANY_CALL = select(tool_calls.c.id).where(tool_calls.c.run_id == bindparam("run")).limit(1)
_ANY_WRITE = _ANY_CALL.where(~tool_calls.c.read_only)

_DROP_CARRIED = delete(carried_writes).where(
    carried_writes.c.run_id == bindparam("run"), carried_writes.c.job.like(bindparam("its_steps"))
)


def read_entries(connection: Connection, user: str, run_ids: Sequence[str]) -> list[JournalEntry]:
    """Reads the runs' entries in order. A run that continues others continues their numbers."""
    rows = connection.execute(_ENTRIES, {"user": user, "runs": run_ids})
    return [JournalEntry(**row._asdict(), **json.loads(row.detail)) for row in rows]


def _has_entries(connection: Connection, run_id: str) -> bool:
    return connection.scalar(_ANY_CALL, {"run": run_id}) is not None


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


def _columns(entry: JournalEntry) -> JsonObject:
    names = ("step", "arguments", "fingerprint", "error", "finished", "part")
    detail = {name: getattr(entry, name) for name in names}
    place = {"run_id": entry.run_id, "number": entry.number}
    return place | {"outcome": entry.outcome, "repeats": entry.repeats, "detail": detail}
