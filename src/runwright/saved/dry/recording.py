"""A recording: what a saved tool's run was given and what it did, for other code to be tried on.

The journal drops a run's results when it ends, since they may hold credentials. A recording is a
redacted copy of limited size, and only a tool's latest runs keep one.
"""

import base64
import dataclasses
import hashlib
import itertools
import json
import re
from datetime import datetime
from typing import Any, Literal, NotRequired

from sqlalchemy import Connection, Row, bindparam, delete, insert, select
from typing_extensions import TypedDict

from runwright.gate.effect import Effect, fingerprint
from runwright.gate.redaction import REDACTED, Redactor
from runwright.gate.results import ToolResult, is_raw_reply
from runwright.json_values import JsonObject, canonical
from runwright.names import python_name
from runwright.sandbox.output import cause_of, shortened
from runwright.saved import storage
from runwright.saved.records import CallOutcome, Firing
from runwright.settings.group import MIB
from runwright.store.tables.recordings import recordings

ROOM_OF_GROUP = 16 * MIB
"""For a tool's recordings of one group. Past it, the oldest are deleted."""
SHOWN_CHARACTERS = 5000
INCOMPLETE = "The run made too many calls, so only the first were recorded."

Group = Literal["failed", "active", "idle"]
"""An idle run succeeded, and made no write and no change to its state or items."""


class RecordedCall(TypedDict):
    key: str
    exact_key: str | None
    kind: str
    name: str
    is_write: bool
    arguments: JsonObject
    result: ToolResult | None
    """None if it was too large, or could not be redacted."""
    number: NotRequired[int]
    """Its number in the run's journal. A write that an earlier run had sent has none."""


class Recording(TypedDict):
    arguments: JsonObject
    starts: dict[str, tuple[JsonObject, str]]
    """By tool, the state with which it began, and when."""
    calls: list[RecordedCall]
    values: dict[str, list[JsonObject]]
    """By name, what the run's memory answered: its seed, and the values of `once` and `spawn`."""
    result_digest: str
    result: str
    state_digest: str
    state: str
    """The state with which it ended."""
    error: str | None
    notes: list[str]
    """What the recording lacks."""


def key_of(effect: Effect, redact: Redactor) -> str:
    """Identifies a call without its credentials, which a test gets only in redacted form."""
    tool, arguments = effect.identify() if effect.identify else (effect.tool, effect.arguments)
    if effect.kind == "request":  # A client's version is no part of what it asks for.
        arguments = arguments | {"headers": arguments["headers"] | {"user-agent": None}}
    return fingerprint(effect.server, tool, redact(arguments))


def exact_key_of(effect: Effect, redact: Redactor) -> str | None:
    """Tells apart the calls that have one key, as those of `?key=A-1` and `?key=A-2` do.

    Returns None for a call with a value that a recording has redacted, which may be any of them.
    """
    arguments = effect.identify()[1] if effect.identify else effect.arguments
    given = {name: value for name, value in arguments.items() if value is not None}
    if effect.kind == "request":  # A client may sign each request anew.
        del given["headers"]
    text = redact.without_variables(canonical(given))
    return None if REDACTED.strip("[]") in text else digest(text)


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
    return {name: shortened(each, SHOWN_CHARACTERS) for name, each in redact(arguments).items()}


def shown_data(call: RecordedCall) -> Any:
    """Returns the data of a call's result, or of a request's reply its body as text."""
    if (result := call["result"]) is None:
        return None
    if is_raw_reply(result) and (body := (result["data"] or {}).get("body")):
        return base64.b64decode(body).decode(errors="replace")
    return result["data"]


def text_of(value: object) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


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
    has_later_success: bool


def store(connection: Connection, row: JsonObject, most_kept: int) -> None:
    """Stores a recording, and deletes the oldest of its group."""
    if firing := storage.firing_of(connection, row["run_id"]):
        connection.execute(_INSERT, row | {"since": firing.since, "timezone": firing.timezone})
        group = {"user": row["owner"], "name": row["tool"], "of": row["kind"]}
        rows = connection.execute(_OF_GROUP, group).all()
        totals = itertools.accumulate(each.size for each in rows)
        count = max(1, min(most_kept, sum(total <= ROOM_OF_GROUP for total in totals)))
        if old := [each.run_id for each in rows[count:]]:
            connection.execute(_DELETE, {"runs": old})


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
    found, last_success = [], next((row for row in rows if row.kind != "failed"), None)
    for row in (row for row in rows if row.run_id in texts):
        if firing := storage.firing_of(connection, row.run_id):
            firing = dataclasses.replace(firing, since=row.since, timezone=row.timezone)
            facts = (row.run_id, row.created_at, row.kind == "failed", firing)
            is_over = last_success is not None and last_success.created_at > row.created_at
            found.append(RecordedRun(*facts, json.loads(texts[row.run_id]), is_over))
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
