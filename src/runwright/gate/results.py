"""A tool's reply to an effect, and the result that the caller gets."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from runwright.errors import RunwrightError, Unavailable
from runwright.json_values import FrozenModel, JsonObject

Outcome = Literal["ok", "failed", "refused", "unknown"]
"""`refused` means never sent. `unknown` means sent with no answer, so it may have run."""

GATEWAY_DOUBTS = (502, 504)
"""A gateway answers these when it got no answer itself, whatever the host behind it did."""

ErrorCode = Literal[
    "not_found",
    "invalid_input",
    "sign_in_required",
    "unavailable",
    "tool_error",
    "no_answer",
    "denied",
]


@dataclass(frozen=True)
class Reply:
    """A tool's answer. It failed if there is an `error`."""

    data: Any = None
    error: str | None = None
    content: list[JsonObject] = field(default_factory=list)
    """Images, audio and resources, as MCP content blocks."""
    parts: list[Any] = field(default_factory=list)
    """If `data` joins several blocks of text, this has each block, parsed if it is JSON."""
    status: int | None = None
    """The status code of an HTTP request."""
    logs: list[str] = field(default_factory=list)
    """What a saved tool printed."""
    headers: dict[str, str] | None = None
    """The headers of an OpenAPI operation's reply, by lower-case name."""


class EarlierCall(FrozenModel):
    """An earlier write, which a person sees beside the one that they are asked about."""

    id: str
    arguments: JsonObject
    """Each is cut after 20,000 characters."""
    state: Literal["ok", "unknown", "unsent", "restored"]
    """It arrived, it may have arrived, or it was only asked for. With `restored`, there is no
    record of it, but it may have been sent after the backup that was made `at` that time."""
    at: datetime
    run_id: str | None = None
    others: int = 0
    """How many more earlier writes of the tool are unmatched. Those are less alike."""


class OutcomeUnknown(RunwrightError):
    """A call was sent, and no answer came."""


class SignInRequired(Unavailable):
    """The user must sign in first. The message names the command for that."""


class Denied(RunwrightError):
    """The person has refused the effect, or nobody approved it in time."""


class ToolResult(TypedDict):
    """The result of a call. It is a dict, because guest code gets the same value."""

    successful: bool
    data: Any
    error: str | None
    error_code: ErrorCode | None
    outcome: Outcome
    content: list[JsonObject]
    """Images, audio and resources, as MCP content blocks."""
    provider: str
    """The server's name."""
    tool: str
    payload_keys: list[str]
    logs: list[str]
    parts: NotRequired[list[Any]]
    """If `data` joins several blocks of text, this has each block, parsed if it is JSON."""
    edited_arguments: NotRequired[JsonObject]
    """The arguments that were sent, if the person who approved the call changed them."""
    is_stand_in: NotRequired[bool]
    """Whether a dry run has held the call back, and made this result up."""
    status: NotRequired[int]
    """The status code of an HTTP request."""
    headers: NotRequired[dict[str, str]]
    """The headers of an OpenAPI operation's reply, by lower-case name."""


OUTCOMES: dict[ErrorCode | None, Outcome] = {
    None: "ok",
    "tool_error": "failed",
    "no_answer": "unknown",
}
"""The outcome for each error code. Every other code means `refused`."""


def result_for(
    server: str, tool: str, arguments: object, reply: Reply, code: ErrorCode | None
) -> ToolResult:
    result = ToolResult(
        successful=code is None,
        data=reply.data,
        error=reply.error,
        error_code=code,
        outcome=OUTCOMES.get(code, "refused"),
        content=reply.content,
        provider=server,
        tool=tool,
        payload_keys=sorted(map(str, arguments)) if isinstance(arguments, dict) else [],
        logs=list(reply.logs),
    )
    if reply.parts:
        result["parts"] = reply.parts
    if reply.status is not None:
        result["status"] = reply.status
    if reply.headers is not None:
        result["headers"] = reply.headers
    return result


def is_raw_reply(result: ToolResult) -> bool:
    """Says whether `data` is the reply to a guest's own request, with its body in base64."""
    return "status" in result and "headers" not in result


def is_in_doubt(result: ToolResult) -> bool:
    """Says whether a write may or may not have taken effect."""
    return result["outcome"] == "unknown" or result.get("status") in GATEWAY_DOUBTS


def no_answer(cause: str, *, is_read: bool = False) -> Reply:
    advice = (
        "The call only reads, so it is safe to try again."
        if is_read
        else "The call may have taken effect, so it was not sent again."
    )
    return Reply(error=f"Outcome unknown: {cause} {advice}")
