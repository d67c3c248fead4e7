"""Records what a saved tool's run was given and what it did, so that other code can be tried on it.

The journal drops a run's results when it ends, since they may hold credentials. A recording is a
redacted copy of limited size, and only a tool's latest runs keep one.
"""

import asyncio
import dataclasses
import hashlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import JsonValue
from sqlalchemy import Connection, Row, bindparam, delete, insert, select
from typing_extensions import TypedDict

from runwright.gate.effect import Effect, Stage, fingerprint
from runwright.gate.journal import JournalEntry
from runwright.gate.redaction import Redactor
from runwright.gate.results import ToolResult
from runwright.json_values import JsonObject, canonical
from runwright.names import python_name
from runwright.runs.records import Run
from runwright.sandbox.broker import Broker, Change, ReplayMemory
from runwright.sandbox.output import cause_of, clip
from runwright.saved import storage
from runwright.saved.job import JobStarts
from runwright.saved.records import CallOutcome, Firing
from runwright.settings.group import MIB
from runwright.store.tables.recordings import recordings

ROOM = 2 * MIB
"""For the calls and values of one run. What doesn't fit is left out."""
ROOM_OF_GROUP = 16 * MIB
"""For a tool's recordings of one group. Past it, the oldest are deleted."""
SHOWN_CHARACTERS = 5000
SEED = "runwright.random_seed"
INNER_START = re.compile(r"[0-9a-f]{32} start$")

Group = Literal["failed", "active", "idle"]
"""An idle run succeeded, and made no write and no change to its state or items."""


class RecordedCall(TypedDict):
    key: str
    kind: str
    name: str
    is_write: bool
    arguments: JsonObject
    result: ToolResult | None
    """None if it was too large."""


class Recording(TypedDict):
    arguments: JsonObject
    starts: dict[str, tuple[JsonObject, str]]
    """By tool, the state with which it began, and when."""
    calls: list[RecordedCall]
    values: dict[str, list[JsonObject]]
    """By name, what the run's memory answered: its seed, and the values of `once` and `spawn`."""
    result_digest: str
    result: str
    error: str | None
    notes: list[str]
    """What the recording lacks."""


class Recorder:
    """Stands between a run's code and its gate, `spawn` and memory, and keeps what passes."""

    def __init__(self, redact: Redactor, starts: JobStarts, most_kept: int) -> None:
        self._redact = redact
        self._starts = starts
        self._most_kept = most_kept
        self._calls: list[tuple[str, RecordedCall]] = []
        self._values: dict[str, list[JsonObject]] = defaultdict(list)
        self._names: dict[str, str] = {}
        self._room = ROOM
        self._notes: dict[str, None] = {}
        self._memory: ReplayMemory | None = None
        self._has_stored = False
        self._row: JsonObject | None = None

    def around(self, broker: Broker) -> Broker:
        gate, spawn = broker.gate, broker.spawn
        if not (self._most_kept and gate and spawn):
            return broker

        async def recorded_spawn(task: str, options: JsonObject) -> str:
            answer = await spawn(task, options)
            self._keep_value(spawn_name(task, options, self._redact), {"value": answer})
            return answer

        self._memory = broker.memory
        memory = self if broker.memory else None
        return dataclasses.replace(
            broker,
            gate=lambda effect: self._call(gate, effect),
            spawn=recorded_spawn,
            memory=memory,
        )

    async def recall(self, name: str) -> JsonObject:
        assert self._memory
        answer = await self._memory.recall(name)
        if name.endswith(SEED):
            self._keep_value(name, answer)
        elif "key" in answer and not INNER_START.search(name):
            self._names[answer["key"]] = name
        return answer

    async def keep(self, key: str, value: JsonValue, also: Change | None = None) -> None:
        assert self._memory
        await self._memory.keep(key, value, also)
        name = self._names.pop(key, None)
        if also:  # An item or an inner tool has ended. A test runs their code again.
            self._has_stored = True
        elif name is not None:
            self._keep_value(name, {"value": value})

    async def finish(
        self, run: Run, arguments: JsonObject, ran: CallOutcome, entries: Sequence[JournalEntry]
    ) -> None:
        """Prepares the recording for `store`. Redacting takes a while, so a thread does it."""
        if self._most_kept:
            self._row = await asyncio.to_thread(self._as_row, run, arguments, ran, entries)

    def store(self, connection: Connection) -> None:
        """Stores the recording, before its schedule notes a success, and deletes the oldest."""
        if (row := self._row) and (firing := storage.firing_of(connection, row["run_id"])):
            connection.execute(_INSERT, row | {"since": firing.since, "timezone": firing.timezone})
            group = {"user": row["owner"], "name": row["tool"], "of": row["kind"]}
            rows = connection.execute(_OF_GROUP, group).all()
            totals = itertools.accumulate(each.size for each in rows)
            count = max(1, min(self._most_kept, sum(total <= ROOM_OF_GROUP for total in totals)))
            if old := [each.run_id for each in rows[count:]]:
                connection.execute(_DELETE, {"runs": old})

    async def _call(self, gate: Stage, effect: Effect) -> ToolResult:
        result = await gate(effect)
        # Policy judges each call again in a test, so its refusals are no part of the past.
        if effect.kind == "saved_tool" or result["error_code"] in ("not_found", "invalid_input"):
            return result
        if self._room <= 0:
            self._notes["The run made too many calls, so only the first were recorded."] = None
            return result
        call = RecordedCall(
            key=key_of(effect, self._redact),
            kind=kind_of(effect),
            name=f"{effect.server}.{effect.tool}",
            is_write=result["outcome"] != "refused" or result["error_code"] == "denied",
            arguments=shown_arguments(effect.arguments, self._redact),
            result=None,
        )
        self._room -= len(json.dumps(call))
        is_streamed = effect.kind == "request" and (result["data"] or {}).get("body", "") is None
        if not is_streamed and self._has_room(result):
            call["result"] = result
        self._calls.append((effect.fingerprint, call))
        return result

    def _keep_value(self, name: str, answer: JsonObject) -> None:
        if self._has_room([name, answer]):
            self._values[name].append(answer)
        else:
            self._notes["A value of once or spawn was too large to record."] = None

    def _has_room(self, value: object) -> bool:
        """Says whether a value fits, and if so counts it. Some room stays for later calls."""
        if (size := len(json.dumps(value))) > self._room * 0.9:
            return False
        self._room -= size
        return True

    def _as_row(
        self, run: Run, arguments: JsonObject, ran: CallOutcome, entries: Sequence[JournalEntry]
    ) -> JsonObject:
        reads = {entry.fingerprint for entry in entries if entry.read_only}
        for its_fingerprint, call in self._calls:
            call["is_write"] &= its_fingerprint not in reads
            if whole := call["result"]:
                call["result"] = self._redact.result(whole)
                self._note_redaction(f"a result of {call['name']}", whole, call["result"])
        if run.attempt > 1:
            self._notes["The run was resumed, and only its last attempt was recorded."] = None
        calls, name = [call for _, call in self._calls], run.spec["tool"]
        result = result_text(ran, self._redact)
        content = Recording(
            arguments=self._redacted("its arguments", arguments),
            starts={
                tool: (self._redacted(f"the state of {tool}", start.state), start.at.isoformat())
                for tool, start in self._starts.items()
            },
            calls=calls,
            values={
                key: [self._redacted_value(key, each) for each in answers]
                for key, answers in self._values.items()
            },
            result_digest=digest(result),
            result=clip(result, SHOWN_CHARACTERS),
            error=None if ran.success else error_text(ran),
            notes=list(self._notes)[:20],
        )
        writes = {call["kind"] for call in calls if call["is_write"]}
        has_acted = writes or self._has_stored or ran.state != self._starts[name].state
        group: Group = "failed" if not ran.success else "active" if has_acted else "idle"
        text = json.dumps(content)
        return {
            "run_id": run.id,
            "owner": run.user,
            "tool": name,
            "kind": group,
            "created_at": self._starts[name].at,
            "size": len(text),
            "content": text,
            "writes": "".join(f"<{digest(each)}>" for each in sorted(writes)),
        }

    def _redacted_value(self, name: str, answer: JsonObject) -> JsonObject:
        """Redacts a value by its name too, as in `once("token", ...)`."""
        if "value" not in answer:
            return answer
        return {"value": self._redacted("a value of once or spawn", [name, answer["value"]])[1]}

    def _redacted(self, what: str, value: Any) -> Any:
        self._note_redaction(what, value, redacted := self._redact(value))
        return redacted

    def _note_redaction(self, what: str, value: object, redacted: object) -> None:
        if value != redacted:
            self._notes[f"What looked like credentials was redacted from {what}."] = None


def key_of(effect: Effect, redact: Redactor) -> str:
    """Identifies a call without its credentials, which a test gets only in redacted form."""
    tool, arguments = effect.identify() if effect.identify else (effect.tool, effect.arguments)
    if effect.kind == "request":  # A client's version is no part of what it asks for.
        arguments = arguments | {"headers": arguments["headers"] | {"user-agent": None}}
    return fingerprint(effect.server, tool, redact(arguments))


def kind_of(effect: Effect) -> str:
    """Names the calls whose results are alike: those of a tool, or of a method and path."""
    name = f"{python_name(effect.server)}.{python_name(effect.tool)}"
    if effect.kind != "request":
        return name
    path = re.sub(r"/[^/]*\d[^/]*", "/*", effect.arguments["url"].partition("?")[0])
    return f"{name} {digest(path)}"


def spawn_name(task: str, options: JsonObject, redact: Redactor) -> str:
    return f"runwright.spawn {digest(canonical(redact({'task': task, **options})))}"


def shown_arguments(arguments: JsonObject, redact: Redactor) -> JsonObject:
    """Redacts a call's arguments, and turns each long one into the head and tail of its text."""
    shown: JsonObject = redact(arguments)
    for name, value in shown.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        shown[name] = value if len(text) <= SHOWN_CHARACTERS else clip(text, SHOWN_CHARACTERS)
    return shown


def result_text(ran: CallOutcome, redact: Redactor) -> str:
    return json.dumps(redact(ran.result), sort_keys=True, ensure_ascii=False)


def error_text(ran: CallOutcome) -> str:
    """Returns the cause of a failure without its traceback, whose lines differ between versions."""
    return cause_of(ran.error or "", 500)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


_C = recordings.c
_INSERT = insert(recordings)
_OF_TOOL = (
    select(*_C["run_id", "kind", "size", "created_at", "since", "timezone"])
    .where(_C.owner == bindparam("user"), _C.tool == bindparam("name"))
    .order_by(_C.created_at.desc())
)
_OF_GROUP = _OF_TOOL.with_only_columns(*_C["run_id", "size"]).where(_C.kind == bindparam("of"))
_OF_RUNS = _C.run_id.in_(bindparam("runs", expanding=True))
_DELETE = delete(recordings).where(_OF_RUNS)


@dataclasses.dataclass(frozen=True)
class RecordedRun:
    run_id: str
    started_at: datetime
    has_failed: bool
    firing: Firing
    content: Recording


def latest(connection: Connection, user: str, name: str, count: int) -> list[RecordedRun]:
    """Chooses the runs to test against, and returns them newest first.

    The last failure comes first in the choice, then the runs that did something, then the idle
    ones and the other failures. So neither a poller nor a job that keeps failing hides the rest.
    """
    rows = connection.execute(_OF_TOOL, {"user": user, "name": name}).all()
    last_failure = next((row for row in rows if row.kind == "failed"), None)

    def rank(row: Row[Any]) -> int:
        return 0 if row is last_failure else 1 if row.kind == "active" else 2

    chosen = {row.run_id for row in sorted(rows, key=rank)[:count]}
    query = select(*_C["run_id", "content"]).where(_OF_RUNS)
    texts = {row.run_id: row.content for row in connection.execute(query, {"runs": list(chosen)})}
    found = []
    for row in (row for row in rows if row.run_id in texts):
        if firing := storage.firing_of(connection, row.run_id):
            firing = dataclasses.replace(firing, since=row.since, timezone=row.timezone)
            facts = (row.run_id, row.created_at, row.kind == "failed", firing)
            found.append(RecordedRun(*facts, json.loads(texts[row.run_id])))
    return found


def last_result(connection: Connection, user: str, name: str, kind: str) -> ToolResult | None:
    """Returns the latest recorded success of such a write: in this tool, or else in another."""
    query = (
        select(_C.content)
        .where(_C.owner == user, _C.kind != "idle", _C.writes.contains(f"<{digest(kind)}>"))
        .order_by((_C.tool == name).desc(), _C.created_at.desc())
        .limit(3)
    )
    found = (success_in(json.loads(text), kind) for text in connection.scalars(query).all())
    return next(filter(None, found), None)


def success_in(content: Recording, kind: str) -> ToolResult | None:
    results = (call["result"] for call in reversed(content["calls"]) if call["kind"] == kind)
    return next((each for each in results if each and each["successful"]), None)
