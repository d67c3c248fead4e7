"""Watches a saved tool's real run, and makes its recording."""

import asyncio
import base64
import dataclasses
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic import JsonValue
from sqlalchemy import Connection

from runwright.gate.carried import NOT_SENT_AGAIN
from runwright.gate.effect import Effect, Stage
from runwright.gate.redaction import Redactor
from runwright.gate.results import ToolResult
from runwright.gate.run_journal import JournalEntry
from runwright.json_values import JsonObject
from runwright.runs.records import Run
from runwright.sandbox.broker import Broker, Change, ReplayMemory
from runwright.sandbox.output import clip
from runwright.saved.dry import recording
from runwright.saved.dry.recording import (
    INCOMPLETE,
    SHOWN_CHARACTERS,
    Group,
    RecordedCall,
    Recording,
    digest,
    error_text,
    exact_key_of,
    key_of,
    kind_of,
    shown_arguments,
    spawn_name,
    text_of,
)
from runwright.saved.job import JobStarts
from runwright.saved.records import CallOutcome
from runwright.settings.group import MIB

ROOM = 2 * MIB
"""For the calls and values of one run. What doesn't fit is left out."""
GZIP_OR_ZLIB = 47
SEED, FOLDER = "runwright.random_seed", "runwright.working_folder"
TIME = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]{5,30})?")
INNER_START = re.compile(r"[0-9a-f]{32} start$")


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
        self._has_stored |= also is not None
        # With `also`, an item or an inner tool has ended, whose code a test runs again.
        if (name := self._names.pop(key, None)) is None or also:
            return
        if isinstance(value, int | float | None) or TIME.fullmatch(str(value)):
            self._keep_value(name, {"value": value})
        elif not name.endswith(FOLDER):  # Any other value may be a secret, with no name to show it.
            self._notes["A value of once is new, since only numbers and times are recorded."] = None

    async def finish(
        self, run: Run, arguments: JsonObject, ran: CallOutcome, entries: Sequence[JournalEntry]
    ) -> None:
        """Prepares the recording for `store`. Redacting takes a while, so a thread does it."""
        if self._most_kept:
            self._row = await asyncio.to_thread(self._as_row, run, arguments, ran, entries)

    def store(self, connection: Connection) -> None:
        """Stores the recording, which must come before its schedule notes a success."""
        if self._row:
            recording.store(connection, self._row, self._most_kept)

    async def _call(self, gate: Stage, effect: Effect) -> ToolResult:
        result = await gate(effect)
        # Policy judges each call again in a test, so its refusals are no part of the past.
        if effect.kind == "saved_tool" or result["error_code"] in ("not_found", "invalid_input"):
            return result
        if self._room <= 0:
            self._notes[INCOMPLETE] = None
            return result
        call = RecordedCall(
            key=key_of(effect, self._redact),
            exact_key=exact_key_of(effect, self._redact),
            kind=kind_of(effect),
            name=f"{effect.server}.{effect.tool}",
            is_write=result["outcome"] != "refused" or result["error_code"] == "denied",
            arguments=shown_arguments(effect.arguments, self._redact),
            result=None,
        )
        self._room -= len(json.dumps(call))
        kept = _readable(result) if effect.kind == "request" else result
        call["result"] = kept if self._has_room(kept) else None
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
        self._number_calls(entries)
        reads = {entry.fingerprint for entry in entries if entry.read_only}
        for its_fingerprint, call in self._calls:
            call["is_write"] &= its_fingerprint not in reads
            if whole := call["result"]:
                call["result"] = self._redact.result(whole)
                self._note_redaction(f"a result of {call['name']}", whole, call["result"])
        if run.attempt > 1:
            self._notes["The run was resumed, and only its last attempt was recorded."] = None
        calls, name = [call for _, call in self._calls], run.spec["tool"]
        result, state = (text_of(self._redact(each)) for each in (ran.result, ran.state))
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
            state_digest=digest(state),
            state=clip(state, SHOWN_CHARACTERS),
            error=None if ran.success else error_text(ran),
            notes=list(self._notes)[:20],
        )
        writes = {call["kind"] for call in calls if call["is_write"]}
        has_stored = self._has_stored or ran.state != self._starts[name].state
        has_acted = writes or has_stored or INCOMPLETE in self._notes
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

    def _number_calls(self, entries: Sequence[JournalEntry]) -> None:
        """Gives each call its number in the journal. Those that were really sent choose first."""
        numbers: dict[str, list[int]] = defaultdict(list)
        for entry in reversed(entries):
            numbers[entry.fingerprint].append(entry.number)

        def was_recalled(call: RecordedCall) -> bool:
            return call["result"] is not None and NOT_SENT_AGAIN in call["result"]["logs"]

        for its_fingerprint, call in sorted(self._calls, key=lambda each: was_recalled(each[1])):
            if numbers[its_fingerprint]:
                call["number"] = numbers[its_fingerprint].pop()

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


def _readable(result: ToolResult) -> ToolResult | None:
    """Returns a request's result with its body decompressed, so that it can be redacted.

    Returns None if the body wasn't kept, is too large, or stays compressed.
    """
    data = result["data"] or {}
    if "body" not in data:
        return result
    if data["body"] is None or len(data["body"]) > ROOM:
        return None
    headers = [each for each in data["headers"] if each[0].lower() != "content-encoding"]
    if headers == data["headers"]:
        return result
    body, stream = base64.b64decode(data["body"]), zlib.decompressobj(wbits=GZIP_OR_ZLIB)
    try:
        body = stream.decompress(body, ROOM)
        is_readable = stream.eof and not stream.unused_data
    except zlib.error:  # `fetch` has decompressed it, or it has another coding.
        is_readable = "\ufffd" not in body.decode(errors="replace")
    plain = result.copy()
    plain["data"] = data | {"headers": headers, "body": base64.b64encode(body).decode()}
    return plain if is_readable else None
