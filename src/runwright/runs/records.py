"""Runs and their parts, as they are stored and as users see them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf

from runwright import tracing
from runwright.json_values import OMIT_IF_EMPTY, OMIT_IF_NONE, JsonObject
from runwright.models.accounts import Account, Spend
from runwright.operations.states import ResumableState
from runwright.rights import INDIVISIBLE, Rights

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")

WithRun = Callable[["Connection", str], None]
"""A change in the transaction that stores a run. It is given the run's id."""
RunStatus = ResumableState
NodeStatus = Literal["queued", "running", "completed", "failed", "canceled", "skipped"]
QuestionState = Literal["open", "answered", "dismissed"]

HIDDEN = "step"
"""The kind of a node that is only a checkpoint. No view shows or counts it."""
ANSWER = "merged"
"""The id of the artifact that holds a run's answer."""


def _as_rights(value: object) -> object:
    return Rights.from_json(value) if isinstance(value, dict) else value


@dataclass(frozen=True)
class NewRun:
    """What a kind of run submits."""

    kind: str
    task: str
    spec: JsonObject = field(default_factory=dict)
    """All that the kind needs to do the work, also in another process."""
    mode: str | None = None
    """The label that lists show. It defaults to the kind."""
    max_usd: float | None = None
    """The run's budget. MAX_USD_PER_RUN is its default and its ceiling."""
    timeout: float | None = None
    """The run's time limit in seconds. It defaults to RUN_TIMEOUT_SECONDS."""
    resumable: bool = True
    """False for work that makes no sense without its caller. It fails if its process dies."""
    needs: Sequence[str] = INDIVISIBLE
    """The settings in which a process must match the run's rights, or leave the run to another."""
    rights: Rights | None = None
    """The run's rights. They default to those of the current work."""
    also: WithRun | None = None
    """More to store with a run that is queued."""


@dataclass(frozen=True)
class Outcome:
    """How a run ended."""

    status: Literal["completed", "failed", "canceled"] = "completed"
    output: str | None = None
    summary: str | None = None
    error: str | None = None
    error_code: str | None = None
    data: JsonObject | None = None
    """The kind's own results. None keeps what `RunContext.save` stored."""


@dataclass(frozen=True)
class NodeEnd(Generic[T]):
    """How a node ended."""

    result: T
    """What a resumed run gets back, whatever the status."""
    status: NodeStatus = "completed"
    model: str | None = None
    error: str | None = None
    detail: JsonObject = field(default_factory=dict)
    """Small JSON that views show beside the node."""
    artifact: str | None = None
    """A JSON object, with the node's text in `output`."""
    also: Callable[["Connection"], None] | None = None
    """Further changes that are made in the same transaction, and so exactly once."""


class Run(BaseModel):
    """A run as its kind sees it."""

    id: str
    user: str = Field(validation_alias="owner")
    kind: str
    mode: str
    status: RunStatus
    task: str
    spec: JsonObject
    data: JsonObject
    max_usd: float
    ancestors: list[str]
    depth: int
    resumable: bool
    executor: str | None
    attempt: int
    """The number of times that a process has claimed the run."""
    seconds_left: float
    queue: str | None = None
    rights: Annotated[InstanceOf[Rights] | None, BeforeValidator(_as_rights)] = None
    """None for a run that 0.1.0 left unfinished, until a process claims it."""
    needs: Annotated[Sequence[str], BeforeValidator(lambda given: given or INDIVISIBLE)] = ()
    waiting_for: str | None = None
    created_at: datetime
    trace: str | None = None
    """The `traceparent` of the span that all of its attempts are children of."""

    @property
    def account(self) -> Account:
        return Account(self.id, self.user, tuple(self.ancestors))

    @property
    def log_fields(self) -> dict[str, str]:
        return {"run_id": self.id, "user": self.user}

    def span(self, verb: Literal["queue", "run"]) -> AbstractContextManager[tracing.OpenSpan]:
        """Opens the span of the run's queueing, or of an attempt at it."""
        facts = {f"runwright.{key}": self.spec.get(key) for key in ("started_by", "schedule_id")}
        facts |= {"runwright.run.id": self.id, "user.id": self.user}
        facts["runwright.run.attempt"] = self.attempt or None
        name = f"{verb} {self.mode} {self.spec.get('tool', '')}".rstrip()
        return tracing.span(name, facts, "PRODUCER" if verb == "queue" else "CONSUMER")

    def traced(self) -> Self:
        """Gives the run a place in the current trace, or in a new one, unless it has a place."""
        if self.trace is None:
            with self.span("queue"):
                self.trace = tracing.current()
        return self


class NodeSpec(BaseModel):
    id: str
    kind: str = "task"
    title: str = ""
    depends_on: list[str] = []
    model: str | None = None


class Node(NodeSpec):
    status: NodeStatus
    started_at: datetime | None
    finished_at: datetime | None
    error: str | None
    detail: JsonObject
    partial: str | None = OMIT_IF_NONE
    """The text that a node has written so far, or had written when it was cut short."""
    cost: Spend = Spend()


class Event(BaseModel):
    id: int
    type: str
    node_id: str | None
    message: str
    created_at: datetime


class RunState(BaseModel):
    run_id: str
    status: RunStatus


class ExplainedState(RunState):
    waiting_for: str | None = OMIT_IF_NONE
    """The approvals that a waiting run needs, or why no process takes a queued one."""


class CreatedRun(RunState):
    created_at: datetime


class Progress(BaseModel):
    total_nodes: int
    done_nodes: int
    """The nodes that were completed or skipped."""
    running_nodes: int
    failed_nodes: int
    percent: int


class RunProgress(ExplainedState):
    progress: Progress
    last_event: str | None
    updated_at: datetime
    error: str | None = OMIT_IF_NONE


class ListedRun(RunState):
    task: str
    """The beginning of the task."""
    kind: str
    mode: str
    usd_estimate: float
    billed: float = 0
    unconfirmed: float = 0
    unpriced_calls: int = 0
    created_at: datetime
    updated_at: datetime
    error_code: str | None = Field(None, exclude=True)
    error: str | None = Field(None, exclude=True)
    """The question, in a list of the tasks that are asking one."""
    question: QuestionState | None = OMIT_IF_NONE
    """What became of the question with which the task ended."""
    folded: int | None = OMIT_IF_NONE
    """How many empty firings came just before this one, with its result, and are not listed."""


class ArtifactMetadata(BaseModel):
    bytes: int
    sha256: str
    created_at: datetime
    path: str


class Artifact(BaseModel):
    artifact_type: str
    content: str
    metadata: ArtifactMetadata


class ListedArtifact(BaseModel):
    node_id: str
    path: str
    model: str | None
    status: NodeStatus
    type: str


class RawOutput(BaseModel, validate_by_name=True):
    node_id: str = Field(serialization_alias="nodeId", validation_alias="nodeId")
    output: str


class SentCall(BaseModel):
    """A write that a run sent."""

    server: str
    tool: str
    arguments: Any
    """They are redacted. Long ones are given as the start of their text."""
    outcome: Literal["ok", "failed", "unknown"]
    error: str | None = OMIT_IF_NONE
    started_at: datetime


class WithSent(ExplainedState):
    sent: list[SentCall] = OMIT_IF_EMPTY
    """The run's last writes, oldest first."""
    sent_earlier: int = Field(0, exclude_if=lambda count: not count)
    """How many more writes came before those."""


class RunResult(WithSent):
    merged_output: str | None
    summary: str
    artifacts: list[ListedArtifact]
    cost: Spend
    data: JsonObject
    error: str | None = OMIT_IF_NONE
    error_code: str | None = OMIT_IF_NONE
    raw_outputs: list[RawOutput] | None = OMIT_IF_NONE


class RunDetail(WithSent):
    """All that a view of one run shows."""

    kind: str
    mode: str
    task: str
    parent_id: str | None
    max_usd: float
    cost: Spend
    progress: Progress
    nodes: list[Node]
    merged_output: str | None
    summary: str | None
    error: str | None
    error_code: str | None
    question: QuestionState | None = OMIT_IF_NONE
    data: JsonObject
    created_at: datetime
    updated_at: datetime
    finished_at: datetime | None


class Health(BaseModel):
    openrouter_configured: bool
    smart_spawn_api_reachable: bool
    db_writable: bool
    artifact_storage_writable: bool
    worker_alive: bool
    problems: list[str]
