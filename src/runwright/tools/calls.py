"""One tool call, and its last stage: the send.

`tools/gate.py` has the stages before it.
"""

import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import pydantic_core

from runwright.errors import InvalidInput, NotFound, RunwrightError
from runwright.tools.results import ErrorCode, Outcome, ToolResult
from runwright.tools.source import JsonObject, OutcomeUnknown, Reply, SignInRequired
from runwright.unicode import to_utf8

REFUSALS: dict[type[RunwrightError], ErrorCode] = {
    NotFound: "not_found",
    InvalidInput: "invalid_input",
    SignInRequired: "sign_in_required",
    RunwrightError: "unavailable",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Consent:
    """What a person said to a call, or to a server's question."""

    approval_id: str | None = None
    """None for an answer that was given in advance."""
    approved_by: str | None = None
    via: str | None = None
    edited: JsonObject | None = None
    denial: str | None = None
    was_declined: bool = False
    """The denial is the person's own, and no expiry or withdrawal."""


AskPerson = Callable[[str, str, JsonObject, JsonObject | None], Awaitable[Consent]]
"""Takes a server, its tool, its question, and the schema of the reply."""


@dataclass(frozen=True)
class CallRequest:
    """As its caller wrote it, with what policy and the person said."""

    server: str
    tool: str
    arguments: JsonObject
    is_permitted: bool = False
    read_only: bool = False
    consent: Consent | None = None
    is_held_back: bool = False
    """Policy permitted it, but it has no approval to go out."""
    identity: JsonObject | None = None
    """Stands for the arguments when calls are compared, if parts of those vary with each try."""

    @property
    def goes_out(self) -> bool:
        return self.is_permitted and not self.is_held_back

    @property
    def may_write(self) -> bool:
        return self.goes_out and not self.read_only

    def denied(self) -> ToolResult:
        denial = self.consent.denial if self.consent else None
        return self._result(Reply(error=denial), "refused", "denied")

    def refused(self, error: RunwrightError) -> ToolResult:
        code = next(code for kind, code in REFUSALS.items() if isinstance(error, kind))
        return self._result(Reply(error=str(error)), "refused", code)

    def unanswered(self, cause: str) -> ToolResult:
        advice = "The call may have taken effect, so it was not sent again."
        error = f"Outcome unknown: {cause} {advice}"
        return self._result(Reply(error=error), "unknown", "no_answer")

    def answered(self, reply: Reply) -> ToolResult:
        if reply.error is None:
            return self._result(reply, "ok", None)
        return self._result(reply, "failed", "tool_error")

    def _result(self, reply: Reply, outcome: Outcome, code: ErrorCode | None) -> ToolResult:
        names = self.arguments if isinstance(self.arguments, dict) else ()
        result = ToolResult(
            successful=outcome == "ok",
            data=reply.data,
            error=reply.error,
            error_code=code,
            outcome=outcome,
            content=reply.content,
            provider=self.server,
            tool=self.tool,
            payload_keys=sorted(map(str, names)),
            logs=list(reply.logs),
        )
        if reply.parts:
            result["parts"] = reply.parts
        if reply.status is not None:
            result["status"] = reply.status
        return result


async def send(
    call: CallRequest, deliver: Callable[[], Awaitable[Reply]], limit: int
) -> ToolResult:
    """Only a source that knows that the tool didn't run can make this a refusal."""
    try:
        return call.answered(_within(limit, await deliver()))
    except OutcomeUnknown as error:
        return call.unanswered(str(error))
    except RunwrightError as error:
        return call.refused(error)
    except Exception as error:
        logger.exception("A tool call failed")
        return call.unanswered(f"runwright failed with {type(error).__name__}. See its log.")


async def refuse(call: CallRequest, error: RunwrightError) -> ToolResult:
    return call.refused(error)


def check_json(arguments: JsonObject) -> None:
    if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
        raise InvalidInput('A tool\'s arguments must be an object, such as {"path": "a.txt"}.')
    try:
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"A tool's arguments must be JSON: {error}.") from None


def canonical(arguments: JsonObject) -> str:
    """For comparing arguments, since to Python `1 == True`."""
    return json.dumps(arguments, sort_keys=True)


def _within(limit: int, reply: Reply) -> Reply:
    parts = [reply.data, reply.error, reply.content]
    try:
        size = len(pydantic_core.to_json(parts))
    except pydantic_core.PydanticSerializationError:
        data = to_utf8(json.dumps(parts, ensure_ascii=False))
        reply, size = replace(Reply(*json.loads(data)), status=reply.status), len(data)
    if size <= limit:
        return reply
    return Reply(
        error=f"The tool ran, but its result of {size:,} bytes is over the limit of {limit:,}. "
        "Ask it for less, or raise RUNWRIGHT_TOOL_RESULT_LIMIT."
    )
