"""An effect is anything that leaves the sandbox: a tool call, an HTTP request or a save."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, Protocol

from runwright.errors import InvalidInput, NotFound, RunwrightError
from runwright.gate.results import (
    Denied,
    EarlierCall,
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
    from sqlalchemy import Connection

    from runwright.gate.approvals.records import Approval, VersionChange

Kind = Literal["tool", "saved_tool", "request", "save", "notice"]
"""A `saved_tool` has no effects of its own. The calls in its code pass the gate one by one."""
NOTICE = ("runwright", "notify")
"""The server and tool of a `notice`, which is a job's message to its own user."""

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
    """It needs approval only because it may write."""
    ALWAYS = 2
    """`confirm` is `all`, or its tool is listed in `confirm_tools`."""


@dataclass(frozen=True)
class Consent:
    """A person's answer to an effect, or to a server's question."""

    approval_id: str | None = None
    """None if the answer was given in advance, as by a rule."""
    approved_by: str | None = None
    via: str | None = None
    edited: JsonObject | None = None
    denial: str | None = None
    was_declined: bool = False
    """Whether the person denied it. False if the approval expired or was withdrawn."""
    is_skipped: bool = False
    """Whether the person has said that it was done already."""
    keeps_rules: bool = False
    """Whether the version that the person has approved gets the rules of the one before it."""


@dataclass(frozen=True)
class Target:
    """An effect that is ready to send, with its exact names and checked arguments."""

    server: str
    tool: str
    arguments: JsonObject
    send: Callable[[], Awaitable[Reply]]
    """Sends the call once. Any error but `OutcomeUnknown` means that nothing was done."""
    read_only: bool = False
    input_schema: JsonObject | None = None
    """If there is a schema, a person may edit the arguments."""
    alias_of: str | None = None
    """The name that settings use for the tool, if it differs from `tool`."""
    is_always_confirmed: bool = False
    """Whether the server's entry lists the tool in `confirmTools`."""
    may_only_read: bool = False
    """Whether a person may mark the tool as a read, because its server marks none."""
    change: VersionChange | None = None
    """What a save would change, for the person who is asked."""


class Carrier(Protocol):
    """Carries a job's writes to its next run. `carried.CarriedWrites` describes the methods."""

    async def recall(self, effect: Effect) -> ToolResult | None: ...

    async def find_similar(self, effect: Effect) -> EarlierCall | None: ...

    async def skip(self, effect: Effect, earlier: EarlierCall, consent: Consent) -> ToolResult: ...

    def note_answer(self, effect: Effect, earlier: EarlierCall, *, is_new: bool) -> None: ...

    def enter(
        self, connection: Connection, call_id: str, effect: Effect, run_id: str | None
    ) -> None: ...

    def store_result(self, connection: Connection, call_id: str, result: ToolResult) -> None: ...

    async def note_unknown(self, call_id: str, effect: Effect) -> None: ...


@dataclass(frozen=True)
class Effect:
    """An effect as its caller wrote it. Each stage of the gate fills in more of its fields."""

    kind: Kind
    server: str
    tool: str
    arguments: JsonObject
    resolve: Callable[[Effect, Rights], Awaitable[Target]]
    """Finds the target and checks it against the rights. Raises `RunwrightError` to refuse."""
    identify: Callable[[], tuple[str, JsonObject]] | None = None
    """Returns the canonical tool and arguments, for a call that has several spellings."""
    carried: Carrier | None = None
    """The earlier writes of its job, if that may be run again."""

    target: Target | None = None
    """Set once policy has permitted the effect."""
    confirmation: Confirmation = Confirmation.NONE
    earlier_approval: Approval | None = None
    """The approval that an earlier attempt at the run requested for the same effect."""
    consent: Consent | None = None
    refusal: RunwrightError | None = None
    """Why the effect won't be sent. A refused effect is still entered in the journal."""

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
        reply = no_answer(cause, is_read=self.read_only)
        return result_for(self.server, self.tool, self.arguments, reply, "no_answer")

    def answered(self, reply: Reply) -> ToolResult:
        code: ErrorCode | None = None if reply.error is None else "tool_error"
        return result_for(self.server, self.tool, self.arguments, reply, code)


def fingerprint(server: str, tool: str, arguments: JsonObject) -> str:
    """Hashes an effect, to find equal ones. Journals store this, so never change the recipe."""
    given = {name: value for name, value in arguments.items() if value is not None}
    text = json.dumps([python_name(server), python_name(tool), given], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


Stage = Callable[[Effect], Awaitable[ToolResult]]
"""One step of the gate. It answers the effect itself, or passes it to the next stage."""
