"""Carries the writes of code that was cut short to its next run, so that none is sent twice.

A write is carried from the moment it is entered until its job has stored that it is done. Until
then, an identical write gets the recorded result. Any other write of the same tool might be the
same one in other words, so it waits for a person.
"""

from __future__ import annotations

import copy
import difflib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from runwright.clock import now
from runwright.gate.effect import Consent, Effect, Stage
from runwright.gate.redaction import Redactor
from runwright.gate.replay import CatchUp
from runwright.gate.results import Denied, EarlierCall, Outcome, Reply, ToolResult, is_in_doubt
from runwright.json_values import JsonObject, canonical
from runwright.names import python_name
from runwright.store.database import Database
from runwright.store.tables.tools import carried_writes
from runwright.work import current_scopes, innermost, is_dry_run

if TYPE_CHECKING:
    from runwright.gate.approvals.requests import ApprovalRequests

OF_TOOL = "tool:"
"""How the job of a saved tool is named. That of a run's step is `RUN_ID/STEP`."""
OF_FIRING = "firing:"
"""How the job of a tick and its retries is named, by its schedule's id, or that of an event."""
OUTSIDE_ITEMS = ""
"""The item of the writes that a job makes outside `each`."""
MOST_COMPARED = 200
COMPARED_CHARACTERS = 2000
LONGEST_KEPT_ARGUMENT = 20_000
NOT_SENT_AGAIN = "Not sent again: this is the outcome of the same call in an earlier run."
SKIPPED = "Not sent: the user says that it was done already. Its reply is not known."

_C = carried_writes.c
_OF_JOB = (_C.owner == bindparam("user"), _C.job == bindparam("of"))
_OF_ITEM = (*_OF_JOB, _C.item == bindparam("in_item"))
_OUTLINE = select(*_C["id", "item", "version", "server", "tool", "fingerprint", "is_stale"])
_OUTLINE = _OUTLINE.add_columns(_C.is_dismissed).order_by(_C.created_at).where(*_OF_JOB)
_OUTLINE_OF_ITEM = _OUTLINE.where(*_OF_ITEM)
_ANY = select(_C.id).where(*_OF_JOB).limit(1)
_BY_ID = _C.id == bindparam("call")
_CHANGE = update(carried_writes).where(_BY_ID)
_MARK_STALE = _CHANGE.values(is_stale=True)
_MARK_DISMISSED = _CHANGE.values(is_stale=True, is_dismissed=True)
_DROP_JOB = delete(carried_writes).where(*_OF_JOB)
_DROP = delete(carried_writes).where(_BY_ID)
_ANSWER = select(*_C["outcome", "result"]).where(_BY_ID)
_WAS_IN_DOUBT = _C.id.in_(bindparam("in_doubt", expanding=True))
_IS_DONE = (*_OF_ITEM, ~_C.is_stale, _C.outcome == "ok", ~_WAS_IN_DOUBT)
_DROP_DONE = delete(carried_writes).where(*_IS_DONE)
_MOVE_DONE = update(carried_writes).where(*_IS_DONE)


@dataclass(eq=False)
class _Write:
    id: str
    fingerprint: str
    name: str
    """Its tool. Once it is dismissed this is its fingerprint, so only its like is asked."""
    place: JsonObject
    """Its job, item and version, as columns."""
    is_stale: bool = False
    """Whether a run has succeeded without making it. Then even an identical write is asked."""
    sent_beside: str | None = None
    """The fingerprint of a write that a person has seen beside it, and had sent as new."""
    groups: list[_Group] = field(default_factory=list)

    def mark_matched(self, *, is_used_up: bool) -> None:
        """Takes it out of the unmatched ones. One that is in doubt answers each identical write."""
        for group in self.groups:
            group.unmatched[self.name].pop(self.id, None)
            if is_used_up:
                group.alike[self.fingerprint].pop(self.id, None)


class _Group:
    """Writes, oldest first, which the writes of one item can match."""

    def __init__(self) -> None:
        self.alike: dict[str, dict[str, _Write]] = defaultdict(dict)
        """By fingerprint, those that answer an identical write."""
        self.unmatched: dict[str, dict[str, _Write]] = defaultdict(dict)
        """By tool, those that this run has not made yet."""

    def add(self, write: _Write) -> None:
        write.groups.append(self)
        self.unmatched[write.name][write.id] = write
        if not write.is_stale:
            self.alike[write.fingerprint][write.id] = write


class CarriedWrites:
    """The carried writes of one job, as one run of it sees them.

    A job is a saved tool that keeps state, a tick or an event, or else one step of one run.
    """

    def __init__(
        self,
        db: Database,
        user: str,
        approvals: Callable[[], ApprovalRequests],
        job: str,
        progress: CatchUp,
        version: int,
        outer: CarriedWrites | None,
        asks_about_unknown: bool,
        scope: str | None,
    ) -> None:
        """`outer` belongs to the job that has called this one.

        `scope` names the saved tool in the questions that are asked before or after its code runs.
        """
        self.item = OUTSIDE_ITEMS
        """The item of `each` that is being handled."""
        self._read, self._write = db.retrying(db.read), db.retrying(db.write)
        self._look_up = db.retrying(db.look_up)
        self._user = user
        self._approvals = approvals
        self._job = job
        self._progress = progress
        self._version = version
        self._of_call: ContextVar[CarriedWrites] = ContextVar("carried")
        self._outer = outer._of_call.get(outer) if outer else None
        self._asks_about_unknown = asks_about_unknown
        self._scope = scope
        self._of_item: dict[str, _Group] = defaultdict(_Group)
        self._in_doubt: set[str] = set()
        """The ids of the writes for which this run's code has got no `ok`."""
        self._unknown: dict[str, str] = {}
        """By id, the item of each write whose outcome the code was told is unknown."""
        self._not_held: set[str] = set()
        self.recalled: set[str] = set()
        """The tools whose writes outside items this run didn't send, as an earlier run had."""
        # Another version may have made inside `each` what this one makes outside, or the reverse.
        self._older_outside, self._older_inside = _Group(), _Group()

    def around(self, gate: Stage) -> Stage:
        """Returns a gate whose effects belong to this job, unless an inner job has taken them."""

        async def stage(effect: Effect) -> ToolResult:
            is_ours = effect.carried is None and effect.kind != "saved_tool"
            carried = self._of_call.get(self)
            return await gate(replace(effect, carried=carried) if is_ours else effect)

        return stage

    def bind_call(self, item: str) -> None:
        """Makes the current task's writes those of `item`, whichever item is handled meanwhile."""
        bound = copy.copy(self)  # The copy shares the groups of writes.
        bound.item = item
        self._of_call.set(bound)

    async def load(self, item: str | None = None) -> None:
        """Reads what earlier runs have left, or reads one item's writes anew after it failed."""
        query, key = _OUTLINE if item is None else _OUTLINE_OF_ITEM, self._key(item)
        if item is None and not await self._look_up(lambda each: each.scalar(_ANY, key)):
            return  # Most jobs have left nothing, and a look-up is quicker than a read.
        rows = await self._read(lambda each: each.execute(query, key).all())
        self._of_item.pop(item or OUTSIDE_ITEMS, None)
        for row in rows:
            self._unknown.pop(row.id, None)
            place = {"job": self._job, "item": row.item, "version": row.version}
            name = row.fingerprint if row.is_dismissed else _name(row.server, row.tool)
            write = _Write(row.id, row.fingerprint, name, place, row.is_stale)
            self._of_item[row.item].add(write)
            if row.version != self._version and item is None:
                (self._older_inside if row.item else self._older_outside).add(write)
        if rows and item is None:
            await self.ask_about_unknown()

    async def recall(self, effect: Effect) -> ToolResult | None:
        """Returns the recorded result of an identical write, if one is carried."""
        groups = [group for group in self._groups() if group.alike]
        fingerprint = effect.fingerprint if groups else ""
        while write := next(_all(group.alike.get(fingerprint) for group in groups), None):
            write.mark_matched(is_used_up=True)
            self._progress.note()
            if row := await self._read(_answer_of, write.id):
                if write.place != self._place and not is_dry_run():
                    await self._write(self._adopt, write.id, fingerprint)
                self._unknown.pop(write.id, None)
                if row.outcome == "ok":
                    self._in_doubt.discard(write.id)
                    self.recalled.update(() if self.item else [write.name])
                else:
                    self._keep_in_doubt(write.id, fingerprint, row.outcome)
                return _result(effect, row.outcome, row.result)
        return None

    async def find_similar(self, effect: Effect) -> EarlierCall | None:
        """Returns the unmatched write of the same tool that is most like this one, if any is left.

        It first gives the code's other tasks a moment to match them.
        """
        assert effect.target
        while (
            unmatched := [each.id for each in self._unmatched(effect)]
        ) and await self._progress.wait():
            pass
        if not unmatched:
            return await self._sent_after_backup(effect.target.arguments)
        query = select(*_C["id", "arguments", "outcome", "created_at", "run_id"])
        query = query.where(_C.id.in_(unmatched)).order_by(_C.created_at)
        rows = await self._read(lambda connection: connection.execute(query).all())
        text = canonical(effect.target.arguments)[:COMPARED_CHARACTERS]
        if (row := max(rows, key=lambda row: _likeness(text, row.arguments), default=None)) is None:
            return await self._sent_after_backup(effect.target.arguments)
        outcome = "ok" if row.outcome == "ok" else "unknown"
        facts = {"at": row.created_at, "run_id": row.run_id, "others": len(rows) - 1}
        return EarlierCall(id=row.id, arguments=json.loads(row.arguments), state=outcome, **facts)

    async def skip(self, effect: Effect, earlier: EarlierCall, consent: Consent) -> ToolResult:
        """Counts the earlier write as this one, because a person has said that it was done."""
        from runwright.gate.approvals import storage

        run_id = innermost(current_scopes(), "run")

        def store(connection: Connection) -> str | None:
            storage.use(connection, consent, earlier.id)
            storage.withdraw_named(connection, self._user, [storage.id_for_outcome(earlier.id)])
            if earlier.state == "restored" and effect.target:  # The home has no record of it yet.
                shown = replace(effect.target, arguments=Redactor(())(effect.target.arguments))
                self.enter(connection, earlier.id, replace(effect, target=shown), run_id)
            row = _answer_of(connection, earlier.id)
            result: str | None = row.result if row and row.outcome == "ok" else None
            self._adopt(connection, earlier.id, effect.fingerprint, outcome="ok", result=result)
            return result

        if write := self._find(effect, earlier):
            write.mark_matched(is_used_up=True)
        return _result(effect, "ok", await self._write(store))

    def note_answer(self, effect: Effect, earlier: EarlierCall, *, is_new: bool) -> None:
        """Notes whether a person, who has seen the earlier write, has this one sent as new."""
        if write := self._find(effect, earlier):
            write.sent_beside = effect.fingerprint if is_new else None

    def enter(
        self, connection: Connection, call_id: str, effect: Effect, run_id: str | None
    ) -> None:
        """Starts to carry a write, in the transaction that enters it in the journal."""
        target = effect.target
        assert target
        connection.execute(_DROP, {"call": call_id})  # An earlier try may have been committed.
        row = self._place | {
            "id": call_id,
            "owner": self._user,
            "run_id": run_id,
            "server": target.server,
            "tool": target.tool,
            "fingerprint": effect.fingerprint,
            "arguments": canonical(_cut(target.arguments)),
            "outcome": "unknown",
            "is_stale": False,
            "is_dismissed": False,
            "created_at": now(),
        }
        connection.execute(insert(carried_writes), row)

    @staticmethod
    def store_result(connection: Connection, call_id: str, result: ToolResult) -> None:
        """Stores how a write ended. One that certainly did nothing is carried no further."""
        if result["outcome"] in ("ok", "unknown"):
            ending = {"outcome": result["outcome"], "result": json.dumps(result)}
            connection.execute(_CHANGE, {"call": call_id, **ending})
        elif not is_in_doubt(result):
            connection.execute(_DROP, {"call": call_id})

    async def note_unknown(self, call_id: str, effect: Effect) -> None:
        """Holds back identical writes from now on, and asks a person whether this one arrived."""
        self._keep_in_doubt(call_id, effect.fingerprint, "unknown")
        await self.ask_about_unknown(call_id)

    async def ask_about_unknown(self, call_id: str | None = None) -> None:
        """Asks about one write, or about all with no outcome. None of those may be in flight."""
        if self._asks_about_unknown:
            query = select(carried_writes).where(*_OF_JOB, _C.outcome == "unknown")
            query = query.where(_C.id == call_id) if call_id else query
            if rows := await self._read(lambda each: each.execute(query, self._key()).all()):
                await self._approvals().ask_whether_arrived(rows, self._scope)

    def has_unknown_write(self) -> bool:
        """Says whether a person has yet to say if one of the current item's writes arrived."""
        return self.item in self._unknown.values()

    def settle(self, connection: Connection) -> None:
        """Drops the current item's writes, in the transaction that stores that it is done.

        A write in doubt stays, even if a person has answered since: the code has yet to learn that.
        So does one that this run didn't make, since a later run still may.
        """
        groups = [self._of_item.pop(self.item, _Group())]
        groups += [] if self.item else [self._older_inside]
        for write in _all(of_tool for group in groups for of_tool in group.unmatched.values()):
            row, this = _answer_of(connection, write.id), {"call": write.id}
            if row and row.outcome != "unknown":
                is_over = write.sent_beside == write.fingerprint or row.outcome == "refused"
                mark = _MARK_DISMISSED if write.sent_beside else _MARK_STALE
                connection.execute(_DROP if is_over else mark, this)
        done = self._key(self.item) | {"in_doubt": list(self._in_doubt)}
        if (outer := self._outer) and outer._job.startswith((OF_TOOL, OF_FIRING)) and not self.item:
            # The outer job may yet fail, and call this one again.
            connection.execute(_MOVE_DONE, done | outer._place)
        else:
            connection.execute(_DROP_DONE, done)

    @property
    def _place(self) -> JsonObject:
        return {"job": self._job, "item": self.item, "version": self._version}

    def _key(self, item: str | None = None) -> JsonObject:
        return {"user": self._user, "of": self._job} | ({} if item is None else {"in_item": item})

    async def _sent_after_backup(self, arguments: JsonObject) -> EarlierCall | None:
        """Returns the write as one that may have gone out, if its job is held since a restore."""
        from runwright.gate.approvals import holds
        from runwright.gate.approvals.records import within

        if (tools := within(current_scopes())) is None or tools in self._not_held:
            return None
        if made_at := await self._read(holds.held_since, self._user, tools):
            return holds.possible_call(arguments, made_at)
        self._not_held.add(tools)  # No hold begins while a process has the home open.
        return None

    def _groups(self) -> list[_Group]:
        older = self._older_outside if self.item else self._older_inside
        own = [self._of_item[self.item]] if self.item in self._of_item else []
        return [*own, older, *(self._outer._groups() if self._outer else ())]

    def _unmatched(self, effect: Effect, most: int | None = MOST_COMPARED) -> list[_Write]:
        assert effect.target
        if not (groups := [group for group in self._groups() if group.unmatched]):
            return []
        names = (effect.fingerprint, _name(effect.target.server, effect.target.tool))
        writes = _all(group.unmatched.get(name) for name in names for group in groups)
        return list(islice(writes, most))

    def _find(self, effect: Effect, earlier: EarlierCall) -> _Write | None:
        return next((each for each in self._unmatched(effect, None) if each.id == earlier.id), None)

    def _keep_in_doubt(self, call_id: str, fingerprint: str, outcome: Outcome) -> None:
        self._in_doubt.add(call_id)
        if outcome == "unknown":
            self._unknown[call_id] = self.item
        self._of_item[self.item].add(write := _Write(call_id, fingerprint, "", self._place))
        write.mark_matched(is_used_up=False)

    def _adopt(
        self, connection: Connection, /, call_id: str, fingerprint: str, **more: object
    ) -> None:
        """Makes an earlier write one of the current item's, with the wording that it has now."""
        renewed = {"call": call_id, "fingerprint": fingerprint, "is_stale": False}
        renewed["is_dismissed"] = False
        connection.execute(_CHANGE, renewed | self._place | more)


def drop(connection: Connection, user: str, job: str) -> None:
    """Drops the writes of a job that is over. A question about one of them stays."""
    connection.execute(_DROP_JOB, {"user": user, "of": job})


def forget(connection: Connection, user: str, job: str) -> None:
    """Drops all writes of a job that is deleted, with the questions about them."""
    from runwright.gate.approvals import holds, storage

    holds.drop(connection, user, job.removeprefix(OF_TOOL))
    dropped = _DROP_JOB.returning(_C.id, _C.outcome)
    rows = connection.execute(dropped, {"user": user, "of": job})
    asked = [storage.id_for_outcome(row.id) for row in rows if row.outcome == "unknown"]
    storage.withdraw_named(connection, user, asked)


def _name(server: str, tool: str) -> str:
    return f"{python_name(server)}.{python_name(tool)}"


def _answer_of(connection: Connection, call_id: str) -> Row[Outcome, str | None] | None:
    return connection.execute(_ANSWER, {"call": call_id}).first()


def _result(effect: Effect, outcome: Outcome, stored: str | None) -> ToolResult:
    if stored:
        result: ToolResult = json.loads(stored)
        result["logs"].append(NOT_SENT_AGAIN)
        return result
    if outcome == "ok":
        return effect.answered(Reply(logs=[SKIPPED]))
    if outcome == "refused":
        return effect.refused(Denied("Denied by the user: it may have been sent already."))
    return effect.unanswered("the same call went out earlier, and no answer was recorded.")


def _all(groups: Iterator[dict[str, _Write] | None]) -> Iterator[_Write]:
    return (write for group in groups if group for write in group.values())


def _likeness(one: str, other: str) -> float:
    ours, theirs = (text[:COMPARED_CHARACTERS].replace('"', " ").split() for text in (one, other))
    return difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio()


def _cut(arguments: JsonObject) -> JsonObject:
    """Cuts each long argument, since they are kept only to be shown."""
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    long = {name: text for name, text in texts.items() if len(text) > LONGEST_KEPT_ARGUMENT}
    return arguments | {name: f"{text[:LONGEST_KEPT_ARGUMENT]}…" for name, text in long.items()}
