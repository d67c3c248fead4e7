"""An effect is anything that leaves the sandbox: a tool call, an HTTP request or a save."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Literal

from runwright.errors import InvalidInput, NotFound, RunwrightError
from runwright.gate.results import (
    Denied,
    ErrorCode,
    Reply,
    SignInRequired,
    ToolResult,
    no_answer,
    result_for,
)
from runwright.json_values import JsonObject
from runwright.names import python_name
from runwright.rights import Rights

if TYPE_CHECKING:
    from runwright.gate.approvals.records import Approval

Kind = Literal["tool", "saved_tool", "request", "save"]
"""A `saved_tool` has no effects but those that its code makes, which pass the gate one by one."""

REFUSALS: dict[type[RunwrightError], ErrorCode] = {
    Denied: "denied",
    NotFound: "not_found",
    InvalidInput: "invalid_input",
    SignInRequired: "sign_in_required",
    RunwrightError: "unavailable",
}


class Confirmation(IntEnum):
    """Why an effect needs approval."""

    NONE = 0
    AS_WRITE = 1
    """Only because it may write."""
    ALWAYS = 2
    """`confirm` is `all`, or its tool is listed in `confirm_tools`."""


@dataclass(frozen=True)
class Consent:
    """What a person said to an effect, or to a server's question."""

    approval_id: str | None = None
    """None for an answer that was given in advance."""
    approved_by: str | None = None
    via: str | None = None
    edited: JsonObject | None = None
    denial: str | None = None
    was_declined: bool = False
    """The denial is the person's own, and no expiry or withdrawal."""


@dataclass(frozen=True)
class Target:
    """An effect as it would go out: with its exact names and checked arguments."""

    server: str
    tool: str
    arguments: JsonObject
    send: Callable[[], Awaitable[Reply]]
    """Sends it once. Unless what it raises is `OutcomeUnknown`, nothing was done."""
    read_only: bool = False
    input_schema: JsonObject | None = None
    """With one, a person may edit the arguments."""
    alias_of: str | None = None
    """The name by which settings know the tool, if that is another."""
    is_always_confirmed: bool = False
    """Its server's entry lists it in `confirmTools`."""
    may_only_read: bool = False
    """Its server marks no reads, so a person may say that this tool is one."""


@dataclass(frozen=True)
class Effect:
    """It has the names and arguments that its caller wrote. Each stage adds what it finds."""

    kind: Kind
    server: str
    tool: str
    arguments: JsonObject
    resolve: Callable[[Effect, Rights], Awaitable[Target]]
    """Its source's part of policy. It raises a `RunwrightError` to refuse the effect."""
    identify: Callable[[], tuple[str, JsonObject]] | None = None
    """Gives the tool and arguments by which to compare it, if it has several spellings."""

    target: Target | None = None
    """Set once policy has permitted it."""
    confirmation: Confirmation = Confirmation.NONE
    earlier_approval: Approval | None = None
    """The same question, as an earlier attempt at the run asked it."""
    consent: Consent | None = None
    refusal: RunwrightError | None = None
    """Why it won't go out. It is still entered in the journal."""

    @property
    def read_only(self) -> bool:
        return self.target is not None and self.target.read_only

    @property
    def may_write(self) -> bool:
        return self.target is not None and self.refusal is None and not self.read_only

    @property
    def fingerprint(self) -> str:
        tool, arguments = self.identify() if self.identify else (self.tool, self.arguments)
        return fingerprint(self.server, tool, arguments)

    def refused(self, error: RunwrightError) -> ToolResult:
        code = next(code for kind, code in REFUSALS.items() if isinstance(error, kind))
        return result_for(self.server, self.tool, self.arguments, Reply(error=str(error)), code)

    def unanswered(self, cause: str) -> ToolResult:
        return result_for(self.server, self.tool, self.arguments, no_answer(cause), "no_answer")

    def answered(self, reply: Reply) -> ToolResult:
        code: ErrorCode | None = None if reply.error is None else "tool_error"
        return result_for(self.server, self.tool, self.arguments, reply, code)


def fingerprint(server: str, tool: str, arguments: JsonObject) -> str:
    """Equal for equal effects. Stored journals hold these, so the recipe must never change."""
    given = {name: value for name, value in arguments.items() if value is not None}
    text = json.dumps([python_name(server), python_name(tool), given], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


Stage = Callable[[Effect], Awaitable[ToolResult]]
"""One step of the gate. It answers the effect itself, or hands it to the stage that it wraps."""
