"""A dry run on the input of a past run. Its recording answers the calls, and no server is asked."""

import dataclasses
import re
from collections import defaultdict, deque
from datetime import datetime

from runwright.errors import InvalidInput, Unavailable
from runwright.gate.effect import Effect
from runwright.gate.results import ToolResult
from runwright.gate.stages import send
from runwright.json_values import JsonObject
from runwright.saved.dry import recording
from runwright.saved.dry.recording import INCOMPLETE, RecordedCall, RecordedRun, text_of
from runwright.saved.dry.results import Comparison
from runwright.saved.dry.run import DryRun, DryServices
from runwright.saved.job import JobStart, JobStarts
from runwright.saved.records import CallOutcome
from runwright.saved.retries import FailureLog
from runwright.saved.runner import Invocation

MOST_DIFFERENCES = 20
WIDTH = 300
CHANGING = re.compile(r"\b(now|today|time|uuid[147]|token_\w+)\(|\bnew Date\(")


class PastRunTest(DryRun):
    def __init__(
        self, services: DryServices, user: str, invocation: Invocation, past: RecordedRun
    ) -> None:
        super().__init__(services, user, invocation)
        self._past = past
        self._failures = FailureLog(self._answer)
        self._unmatched: dict[str, deque[RecordedCall]] = defaultdict(deque)
        self._last_reads: dict[str, RecordedCall] = {}
        for call in past.content["calls"]:
            self._unmatched[call["key"]].append(call)
            if not call["is_write"]:
                self._last_reads[call["key"]] = call
        self._values = {name: deque(each) for name, each in past.content["values"].items()}
        self._new_writes: list[tuple[str, str, JsonObject]] = []
        self._differences = [each for each in past.content["notes"] if each == INCOMPLETE]
        self.notes += [each for each in past.content["notes"] if each != INCOMPLETE]

    async def repeat(self) -> CallOutcome:
        past, starts = self._past, JobStarts()
        for name, (state, at) in past.content["starts"].items():
            starts[name] = JobStart(state, datetime.fromisoformat(at))
        # The run's id is part of the seed of `random`.
        return await self.execute(starts, past.firing, f"run:{past.run_id}")

    def compare(self, ran: CallOutcome) -> Comparison:
        """Says how the code's writes and its ending differ from those of the past run."""
        found = [*self._changed_ending(ran), *self._differences, *self._changed_writes()]
        if found and CHANGING.search(self._invocation.definition.code):
            self._note("The clock and random ids are today's, unless they come from job or once.")
        if stopped := self.how_far(ran):
            self.notes.insert(0, stopped)
        if len(found) > MOST_DIFFERENCES:
            found[MOST_DIFFERENCES:] = [f"And {len(found) - MOST_DIFFERENCES} more."]
        return Comparison(
            run_id=self._past.run_id,
            started_at=self._past.started_at,
            status="failed" if self._past.has_failed else "completed",
            success=ran.success,
            same=not found,
            differences=found,
            notes=self.notes,
        )

    def met_outage(self, ran: CallOutcome) -> bool:
        """Says whether the code failed only on the recorded answers of an outage that is over."""
        return self._past.has_later_success and self._failures.is_outage(ran.error or "")

    async def recall(self, name: str) -> JsonObject:
        recorded = self._values.get(name)
        return recorded.popleft() if recorded else await super().recall(name)

    async def _spawn(self, task: str, options: JsonObject) -> str:
        if recorded := self._values.get(recording.spawn_name(task, options, self._redact)):
            return str(recorded.popleft()["value"])
        self._differences.append(f"It now spawns {_brief(self._redact(task))}.")
        raise self._missing("that spawn", "wasn't recorded")

    async def _gate(self, effect: Effect) -> ToolResult:
        return await self._failures(effect)

    async def _answer(self, effect: Effect) -> ToolResult:
        if effect.kind == "tool":
            effect = dataclasses.replace(effect, resolve=self._toolbox.resolve_as_listed)
        effect = await self._toolbox.gate.policy.decide(effect)
        if effect.kind == "saved_tool" or isinstance(effect.refusal, InvalidInput):
            return await send(effect)
        name = f"{effect.server}.{effect.tool}"
        call = self._take_recorded(effect, name)
        if effect.may_write:
            self._list(effect)
        if call and call["result"]:
            return call["result"]
        if effect.refusal:
            return await send(effect)
        shown = recording.shown_arguments(effect.arguments, self._redact)
        if effect.read_only:
            if call is None:
                self._differences.append(f"It now reads {name} {_brief(shown)}.")
            why = "was too large to record, or unreadable" if call else "wasn't recorded"
            return effect.refused(self._missing(f"a read of {name}", why))
        kind = recording.kind_of(effect)
        if call is None:
            self._new_writes.append((kind, name, shown))
        if of_that_run := recording.success_in(self._past.content, kind):
            self._last_results[kind] = of_that_run
        return await self._stand_in(effect)

    def _take_recorded(self, effect: Effect, name: str) -> RecordedCall | None:
        """Finds the recorded call that an effect repeats. A read may be repeated many times."""
        key = recording.key_of(effect, self._redact)
        exact, alike = recording.exact_key_of(effect, self._redact), self._unmatched[key]
        if alike:
            at = next((at for at, each in enumerate(alike) if each["exact_key"] == exact), 0)
            call = alike[at]
            del alike[at]
        elif key in self._last_reads:
            call = self._last_reads[key]
        else:
            return None
        if exact and exact != call["exact_key"]:
            self._differences.append(f"In {name}, a value differs that looks like a credential.")
        return call

    def _missing(self, what: str, why: str) -> Unavailable:
        self._obstacle = f"It got as far as {what}, whose result {why}."
        self._note(message := f"The result of {what} {why}, and this test asks no server.")
        return Unavailable(message)

    def _changed_ending(self, ran: CallOutcome) -> list[str]:
        then = self._past.content
        if not ran.success:
            if (error := recording.error_text(ran)) == then["error"]:
                return []
            before = f" It had failed with: {then['error']}" if then["error"] else ""
            return [f"It now fails: {error}{before}"]
        if then["error"] is not None:
            return [f"It now succeeds. It had failed with: {then['error']}"]
        found = []
        for name, old, its_digest, value in [
            ("result", then["result"], then["result_digest"], ran.result),
            ("state that it leaves", then["state"], then["state_digest"], ran.state),
        ]:
            if recording.digest(new := text_of(self._redact(value))) != its_digest:
                found.append(f"The {name} {_change(old, new)}.")
        return found

    def _changed_writes(self) -> list[str]:
        """Pairs each new write with the first of its kind that is no longer made."""
        left = {id(call) for alike in self._unmatched.values() for call in alike}
        dropped: dict[str, deque[RecordedCall]] = defaultdict(deque)
        for call in self._past.content["calls"]:
            if call["is_write"] and id(call) in left:
                dropped[call["kind"]].append(call)
        found = []
        for kind, name, new in self._new_writes:
            if not dropped[kind]:
                found.append(f"It now calls {name} {_brief(new)}.")
                continue
            old = dropped[kind].popleft()["arguments"]
            texts = {key: (text_of(old.get(key)), text_of(new.get(key))) for key in old | new}
            changes = [f"{key} {_change(*pair)}" for key, pair in texts.items() if len({*pair}) > 1]
            found.append(f"In {name}, {'; '.join(changes) or 'a long argument differs'}.")
        rest = (call for alike in dropped.values() for call in alike)
        return found + [f"It no longer calls {c['name']} {_brief(c['arguments'])}." for c in rest]


def _brief(value: object) -> str:
    return _window(text_of(value), 0)


def _change(old: str, new: str) -> str:
    """Shows two texts, from a little before the place where they begin to differ."""
    pairs = enumerate(zip(old, new, strict=False))
    first = next((at for at, (a, b) in pairs if a != b), min(len(old), len(new)))
    start = 0 if first < WIDTH // 2 else first - 40
    return f"was {_window(old, start)}, and is now {_window(new, start)}"


def _window(text: str, start: int) -> str:
    return ("…" if start else "") + text[start : start + WIDTH] + (text[start + WIDTH :] and "…")
