"""Sends a model's request to save or schedule through the gate, like any other write."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import BaseModel

from runwright.errors import RunwrightError
from runwright.gate.approvals.records import ComparedRun, VersionChange
from runwright.gate.effect import Consent, Effect, Target
from runwright.gate.results import Reply
from runwright.gate.stages import confirmation
from runwright.json_values import JsonObject
from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.saved.dry.service import ToolTests
from runwright.saved.records import Definition
from runwright.saved.runner import Invocation
from runwright.saved.versions.changes import Terms

SERVER = "runwright"
PAST_RUNS = 10
TEST_SECONDS = 30
NOBODY_ASKED = (
    "No person was asked about that. Save a version that takes both the old and the new arguments, "
    "then change what uses it. Or have the user save it with `runwright tools save --force`."
)

Result = TypeVar("Result", bound=BaseModel)


@dataclass
class VersionQuestion:
    """What a person is shown about a model's save, and what they answer."""

    describe: Callable[[], Awaitable[VersionChange]]
    """Describes the change. That runs the code, so it is done only if a person is asked."""
    rights: Rights
    change: VersionChange | None = None
    consent: Consent | None = None

    @property
    def terms(self) -> Terms:
        terms = Terms(way_on=NOBODY_ASKED, model_rights=self.rights)
        if self.consent and self.consent.approval_id:  # Otherwise a rule has answered, or nothing.
            return replace(terms, shown=self.change, keep_rules=self.consent.keeps_rules)
        return terms


async def with_past_runs(
    tests: ToolTests, user: str, change: VersionChange, new: Definition
) -> VersionChange:
    """Adds how a new version does on the tool's last runs, or else why that is not known."""
    if change.replaces is None:
        return change
    runs, warnings = [], ["It has no recorded run to be tested against."]
    try:
        async with asyncio.timeout(TEST_SECONDS):
            invocation = Invocation(change.tool, new, new.uses, {})
            past = await tests.against_past(user, invocation, PAST_RUNS)
    except TimeoutError:
        warnings = [f"The test against its past runs was given up after {TEST_SECONDS} s."]
    except RunwrightError as error:
        warnings = [f"It wasn't tested against its past runs. {error}"]
    else:
        for each in past.runs or ():
            facts = each.model_dump(include={"run_id", "success", "same"})
            said = each.differences + ([] if each.same else each.notes)
            runs.append(ComparedRun(**facts, had_failed=each.status == "failed", differences=said))
        warnings = past.notes if runs else warnings
    return change.model_copy(update={"runs": runs, "warnings": change.warnings + warnings})


async def through_gate(
    broker: Broker,
    action: str,
    shown: JsonObject,
    work: Callable[[], Awaitable[Result]],
    result_type: type[Result],
    question: VersionQuestion | None = None,
) -> Result:
    """Run `work` once the gate allows it, or raise. A person who is asked sees `shown`."""
    failures: list[RunwrightError] = []

    async def send() -> Reply:
        try:
            return Reply((await work()).model_dump(mode="json"))
        except RunwrightError as error:
            failures.append(error)
            return Reply(error=str(error))

    async def resolve(effect: Effect, rights: Rights) -> Target:
        """Adds the change to the target. The gate calls this before it asks, and afterwards."""
        target = Target(SERVER, action, shown, send)
        if not (question and confirmation(rights, "save", target)):
            return target
        question.change = question.change or await question.describe()
        question.consent = effect.consent
        return replace(target, change=question.change)

    assert broker.gate is not None
    result = await broker.gate(Effect("save", SERVER, action, shown, resolve))
    if not result["successful"]:
        raise failures[0] if failures else RunwrightError(result["error"])
    return result_type.model_validate(result["data"])
