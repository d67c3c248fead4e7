"""Keeps a retry or a replay from repeating a run's changes to mounted files, such as an append.

The gate can't hold such a change back. So the code announces each one, and the run stores whether
it has made any that starting again would make a second time.
"""

import dataclasses

from pydantic import JsonValue

from runwright.gate.effect import Effect, Target
from runwright.gate.results import Reply
from runwright.json_values import JsonObject, as_object
from runwright.rights import Rights
from runwright.runs.context import RunContext
from runwright.sandbox.broker import Broker, Change
from runwright.saved.records import CallOutcome
from runwright.work import WorkContext

IN_RETRY, IN_REPLAY = "changed_file", "changed_file_in_replay"
"""The keys in a run's data of the first file whose change would be repeated."""
LONGEST_PATH = 200
QUESTION = (
    "The run was cut short after it may have changed this file. To go on, its code must start "
    "again and repeat that change. Undo the change and approve, or deny to end the run."
)


class FileChanges:
    """Stands between a run's code and its replay memory, which tells when a part is done."""

    def __init__(self, context: RunContext, broker: Broker) -> None:
        assert broker.memory and broker.gate
        self.facts: JsonObject = context.run.data
        self.broker = dataclasses.replace(broker, memory=self, note_file_change=self._note)
        self._context = context
        self._memory = broker.memory
        self._gate = broker.gate
        self._before: dict[str, JsonObject] = {}

    async def ask_before_replay(self, scope: str) -> CallOutcome | None:
        """Asks a person if this attempt would repeat a change. Returns the outcome of a denial."""
        if not (path := self.facts.get(IN_REPLAY)):
            return None
        number = self.facts.get("replays", 0) + 1
        shown = {"file": path, "question": QUESTION, "replay": number}
        with WorkContext(scope).entered():
            answer = await self._gate(Effect("notice", "runwright", "replay", shown, _as_question))
        if not answer["successful"]:
            error = f"{answer['error']} A replay would have repeated its change to {path}."
            is_denied = error.startswith("Denied by the user")
            return CallOutcome(False, error=error, error_code="denied" if is_denied else "failed")
        await self._store({IN_REPLAY: None, "replays": number})
        return None

    async def recall(self, name: str) -> JsonObject:
        found = await self._memory.recall(name)
        if "key" in found:
            self._before[found["key"]] = self.facts
        return found

    async def keep(self, key: str, value: JsonValue, also: Change | None = None) -> None:
        """Forgets the changes inside a part that has ended, since a replay skips that part.

        A retry skips only an item. It calls `once` and inner tools again.
        """
        await self._memory.keep(key, value, also)
        before, is_item = self._before.pop(key), also and "changed" in as_object(value)
        names = (IN_REPLAY, IN_RETRY) if is_item else (IN_REPLAY,)
        await self._store({name: before.get(name) for name in names})

    async def _note(self, path: str) -> None:
        path = path[-LONGEST_PATH:]
        await self._store({name: self.facts.get(name, path) for name in (IN_REPLAY, IN_RETRY)})

    async def _store(self, changes: JsonObject) -> None:
        facts = {name: value for name, value in (self.facts | changes).items() if value}
        if facts != self.facts:
            await self._context.save(facts)
            self.facts = facts


async def _as_question(effect: Effect, _rights: Rights) -> Target:
    async def go_on() -> Reply:
        return Reply()

    names = (effect.server, effect.tool, effect.arguments)
    return Target(*names, go_on, read_only=True, is_always_confirmed=True)
