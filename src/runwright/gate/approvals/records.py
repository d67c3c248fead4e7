"""Approvals, answers and rules, as users see them."""

import secrets
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field

from runwright.clock import now
from runwright.errors import InvalidInput
from runwright.gate.approvals import patterns
from runwright.gate.policy import is_in_uses
from runwright.gate.results import EarlierCall
from runwright.json_values import FrozenModel, JsonObject, canonical, check_json
from runwright.settings.hosts import HostPattern
from runwright.work import innermost

ApprovalKind = Literal["call", "question", "repeat", "outcome", "restore"]
"""A `question` is another server's elicitation. A `repeat` is a call that may be an earlier write
in other words. An `outcome` asks whether a write that got no answer has arrived, and holds nothing
up: to approve it lets the job send that write again, and to skip it says that it has arrived.
A `restore` holds a job after a restore: until it is approved, each of its writes is a `repeat`."""
ApprovalState = Literal["pending", "approved", "denied", "skipped", "expired", "withdrawn"]

ABOUT = "about:"
"""Stands before each scope of the work whose write an `outcome` question is about."""
MAX_NEXT_CALLS = 1_000_000
MAX_REASON_LENGTH = 2000


class Rule(FrozenModel):
    """Allows every call of a tool whose arguments include `fixed`, and fit `match`."""

    id: str
    server: str
    tool: str
    fixed: JsonObject
    match: dict[str, str] = {}
    """A pattern for each of some arguments."""
    within: str | None
    """If set, the rule applies only inside that version of a saved tool."""
    created_at: datetime
    only_reads: bool = False
    """The person has said that the tool only reads, so its calls count as reads."""
    schedule_id: str | None = None
    """If set, the rule applies only to that schedule's firings.

    `server` and `tool` then hold an entry of `uses`: a module and a glob, or `host:HOST` and `*`.
    """

    def allows(self, call: "NewApproval | Approval", saved_tools: str | None) -> bool:
        """Says whether the rule covers a call that is made inside a chain of saved tools.

        The caller must check that the rule's tool, or else its schedule, is that of the call.
        """
        if self.schedule_id:
            return self.within == (saved_tools or "").partition(" > ")[0] and self._is_used_by(call)
        given = {name: call.arguments[name] for name in self.fixed if name in call.arguments}
        if self.within not in (None, saved_tools) or canonical(given) != canonical(self.fixed):
            return False
        return patterns.mismatch(self.match, call.arguments) is None

    def _is_used_by(self, call: "NewApproval | Approval") -> bool:
        if not self.server.startswith("host:"):
            return is_in_uses([f"{self.server}.{self.tool}"], call.server, call.tool)
        if call.input_schema is not None:  # A call with a schema is no HTTP request.
            return False
        return HostPattern.parse(self.server.removeprefix("host:")).matches_server(call.server)


class ComparedRun(FrozenModel):
    """How a new version does on the recorded input of a past run."""

    run_id: str
    had_failed: bool
    """Whether the run failed at the time."""
    success: bool
    """Whether the new version succeeds on that input."""
    same: bool
    differences: list[str]


class VersionChange(FrozenModel):
    """What saving a version of a tool would change."""

    tool: str
    replaces: int | None
    """The live version, with which the rest is compared. None for a new tool."""
    diff: str | None = None
    """A unified diff of the code. None for a new tool, and for code too long to compare."""
    gained: list[str] = []
    lost: list[str] = []
    """The rights that it gains and loses, as entries of `uses`."""
    packages_added: list[str] = []
    packages_removed: list[str] = []
    breaks: list[str] = []
    """The schedules and the calling tools that would fail with it."""
    runs: list[ComparedRun] = []
    """The last runs, newest first."""
    warnings: list[str] = []
    """What the checks have found, or why there was no test."""
    rules: list[Rule] = []
    """The live version's rules. They hold for the new one only if the answer keeps them."""
    schedule: str | None = None
    """The schedule that is stored with it, in words."""
    definition: JsonObject | None = None
    """Set for a proposal. No process waits for that, so the answer itself stores this version."""


class Approval(FrozenModel):
    id: str
    user: str
    kind: ApprovalKind
    state: ApprovalState
    server: str
    tool: str
    arguments: JsonObject
    """Exactly what would be sent. A question has its `message` here, and maybe a `url`."""
    input_schema: JsonObject | None
    """The schema for edited arguments or a question's reply. None if neither is possible."""
    run_id: str | None
    notebook_id: str | None
    cell_id: str | None
    within: str | None
    """The saved tool and version that makes the call."""
    execution: str | None
    """An id that all calls from one execution of some code share."""
    created_at: datetime
    expires_at: datetime
    answered_at: datetime | None
    answered_via: str | None
    edited: JsonObject | None
    """The person's arguments, or their reply to a question."""
    reason: str | None
    keeps_rules: bool = False
    """Whether the answer has given the rules in `change` to the new version."""
    may_only_read: bool
    """Whether the answer may mark the tool as a read, because its server marks none."""
    earlier: EarlierCall | None
    """The write that a `repeat` may repeat, that an `outcome` is about, or that a `call` replaces
    in a replay."""
    change: VersionChange | None = None
    """Set if the call saves a version of a tool."""
    call_id: str | None = Field(None, exclude=True)
    """The id of the journal's entry for its call, once that is made."""
    was_shown: bool = Field(exclude=True)
    """Whether a result that was given to an agent has listed this approval."""
    dialog_at: datetime | None = Field(exclude=True)
    """When an MCP host was asked to show a dialog for this approval."""

    @property
    def name(self) -> str:
        return f"{self.server}.{self.tool}"

    @property
    def has_rules_to_keep(self) -> bool:
        return bool(self.change and self.change.rules)

    @property
    def is_proposal(self) -> bool:
        return bool(self.change and self.change.definition)

    @property
    def needs_own_answer(self) -> bool:
        """Whether a careless answer could send a write twice, or lose it."""
        return self.kind in ("repeat", "outcome", "restore")


class Decision(FrozenModel):
    """A person's answer."""

    model_config = ConfigDict(extra="forbid")

    approve: bool = True
    arguments: JsonObject | None = None
    """Arguments to send in place of the code's, or the reply to a question."""
    reason: str | None = Field(None, max_length=MAX_REASON_LENGTH)
    always: bool = False
    """Also allow the tool from now on."""
    fixed: list[str] = []
    """Allow the tool from now on, but only while these arguments keep their values."""
    match: dict[str, str] = {}
    """Allow the tool from now on, but only while these arguments match their patterns."""
    next_calls: int = Field(0, ge=0, le=MAX_NEXT_CALLS)
    """Also allow that many more calls of the tool in the same execution."""
    only_reads: bool = False
    """The tool only reads, so its calls count as reads from now on."""
    skip: bool = False
    """It was done already, so nothing is sent, and the code is told that the call succeeded."""
    keep_rules: bool = False
    """The rules of a tool's live version also hold for the version that is approved."""

    @property
    def makes_rule(self) -> bool:
        return self.always or self.only_reads or bool(self.fixed or self.match)

    def check(self, named: list[Approval]) -> None:
        """Raises `InvalidInput` if the fields conflict, or don't suit the named approvals."""
        is_standing = self.makes_rule
        patterns.check(self.match)
        if named[1:] and (own := next((a for a in named if a.needs_own_answer), None)):
            raise InvalidInput(
                f"{own.id} is about a write that may have been sent before, so it needs an answer "
                f"of its own. See it with `runwright approvals show {own.id}`, and give the other "
                "ids without it. Nothing was answered."
            )
        if self.only_reads and (self.always or self.fixed or self.match):
            raise InvalidInput("Say that the tool only reads, or allow it always, but not both.")
        if self.only_reads and (other := next((a for a in named if not a.may_only_read), None)):
            raise InvalidInput(
                f"{other.id} can't be marked as a read. That is only for the tools of a server "
                "that marks no reads itself. Allow it always instead."
            )
        self._check_versions(named)
        has_more = is_standing or self.next_calls or self.keep_rules or self.arguments is not None
        if named[0].kind == "restore" and (has_more or self.skip or not self.approve):
            raise InvalidInput(
                f"{named[0].id} holds a job. Approve it to release the job, or leave it open."
            )
        if not self.approve and has_more:
            raise InvalidInput("A denial takes only a reason.")
        if self.skip and (has_more or not self.approve):
            raise InvalidInput("Skipping a call as done takes only a reason.")
        if self.skip and (new := next((a for a in named if a.kind in ("call", "question")), None)):
            raise InvalidInput(f"Nothing like {new.id} was sent before, so approve or deny it.")
        if has_more and (past := next((a for a in named if a.kind == "outcome"), None)):
            raise InvalidInput(f"{past.id} asks whether a call arrived. Skip, approve or deny it.")
        if is_standing and self.next_calls:
            raise InvalidInput("Allow the tool always, or for its next calls, but not both.")
        if self.arguments is not None and len(named) > 1:
            raise InvalidInput("Arguments are edited for one call at a time. Give one id.")
        if (is_standing or self.next_calls) and any(each.kind == "question" for each in named):
            raise InvalidInput("A server's question can't be answered in advance.")

    def _check_versions(self, named: list[Approval]) -> None:
        if self.keep_rules and not any(each.change for each in named):
            raise InvalidInput("Rules are kept only when you approve a version of a saved tool.")
        if self.makes_rule and (proposal := next((a for a in named if a.is_proposal), None)):
            raise InvalidInput(f"{proposal.id} is a repair, and each of those needs an answer.")

    def arguments_for(self, approval: Approval) -> JsonObject | None:
        """Returns the person's arguments, checked against the schema, or None if unchanged."""
        is_form = approval.kind == "question" and approval.input_schema is not None
        if not self.approve or (self.arguments is None and not is_form):
            return None
        check_json(given := self.arguments or {})
        if not is_form and canonical(given) == canonical(approval.arguments):
            return None
        if approval.input_schema is None:
            raise InvalidInput(f"{approval.id} can't be edited. Approve or deny it as it is.")
        from runwright.gate.arguments import ArgumentCheck

        # A reply is flat, and holds only what was asked for.
        schema = approval.input_schema | ({"additionalProperties": False} if is_form else {})
        try:
            return ArgumentCheck(schema)(given)
        except InvalidInput as error:
            what = "reply doesn't fit the question" if is_form else "arguments don't fit the tool"
            raise InvalidInput(f"The {what}: {error}. {approval.id} still waits.") from None


class Answered(FrozenModel):
    answered: list[Approval]
    """The named approvals, then those that the new rule or allowance also approved."""
    too_late: list[Approval]
    """The named approvals that were no longer waiting."""
    rules: list[Rule]


@dataclass(frozen=True)
class NewApproval:
    """A request for approval, before it is stored."""

    kind: ApprovalKind
    server: str
    tool: str
    arguments: JsonObject
    input_schema: JsonObject | None
    scopes: tuple[str, ...]
    step: str | None = None
    fingerprint: str | None = None
    """With `step`, this lets the approval outlive its process, for a replay to find."""
    is_always_confirmed: bool = False
    """Whether it would wait even as a read. Then only a rule for this very tool allows it."""
    may_only_read: bool = False
    earlier: EarlierCall | None = None
    change: VersionChange | None = None
    asked_at: datetime = field(default_factory=now)
    """Orders calls as the code made them, whichever of them is stored first."""

    @property
    def run_id(self) -> str | None:
        return innermost(self.scopes, "run")

    @property
    def execution(self) -> str | None:
        """Identifies the execution, also across replays. A task's direct calls count as one."""
        execution = innermost(self.scopes, "execution")
        return f"{self.run_id}/{self.step}" if execution and self.step else execution or self.run_id


def within(scopes: tuple[str, ...] | list[str]) -> str | None:
    """Names the whole chain of saved tools, so a new outer version inherits no inner rule."""
    saved = [scope.removeprefix("saved:") for scope in scopes if scope.startswith("saved:")]
    return " > ".join(saved) or None


def new_id() -> str:
    return secrets.token_hex(6)


def topic(user: str) -> str:
    """Returns the topic that is notified when one of the user's approvals or rules changes."""
    return f"approvals:{user}"
