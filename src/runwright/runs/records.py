"""Runs and their parts, as they are stored and as users see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf

from runwright.models.accounts import Account, Spend
from runwright.operations.states import ResumableState
from runwright.rights import INDIVISIBLE, Rights

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")

RunStatus = ResumableState
NodeStatus = Literal["queued", "running", "completed", "failed", "canceled", "skipped"]

HIDDEN = "step"
"""The kind of a node that is only a checkpoint. No view shows or counts it."""
ANSWER = "merged"
"""The id of the artifact that holds a run's answer."""


def _is_none(value: object) -> bool:
    return value is None


@dataclass(frozen=True)
class NewRun:
    kind: str
    task: str
    spec: dict[str, Any] = field(default_factory=dict)
    """JSON: all that the kind needs to do the work, also in another process."""
    mode: str | None = None
    """What lists show. The kind, if unset."""
    max_usd: float | None = None
    """MAX_USD_PER_RUN if unset, and never more."""
    timeout: float | None = None
    """RUN_TIMEOUT_SECONDS if unset."""
    resumable: bool = True
    """False for work that makes no sense without its caller. It fails if its process dies."""
    needs: Sequence[str] = INDIVISIBLE
    """The settings in which a process must match the run's rights, or leave the run to another."""


@dataclass(frozen=True)
class Outcome:
    status: Literal["completed", "failed", "canceled"] = "completed"
    output: str | None = None
    summary: str | None = None
    error: str | None = None
    error_code: str | None = None
    data: dict[str, Any] | None = None
    """JSON, particular to the kind. None keeps what was saved along the way."""


@dataclass(frozen=True)
class NodeEnd(Generic[T]):
    result: T
    """What a resumed run gets back, whatever the status."""
    status: NodeStatus = "completed"
    model: str | None = None
    error: str | None = None
    detail: dict[str, Any] = field(default_factory=dict)
    """Small JSON that views show beside the node."""
    artifact: str | None = None
    artifact_type: str = "raw"
    """A `raw` artifact is a JSON object, with the node's text in `output`."""
    also: Callable[["Connection"], None] | None = None
    """More that is written in the same transaction, and so exactly once."""


class Run(BaseModel):
    """A run as its kind sees it."""

    id: str
    user: str = Field(validation_alias="owner")
    kind: str
    mode: str
    status: RunStatus
    task: str
    spec: dict[str, Any]
    data: dict[str, Any]
    max_usd: float
    ancestors: list[str]
    depth: int
    resumable: bool
    executor: str | None
    attempt: int
    """1 at first, and one more each time that the run is resumed."""
    seconds_left: float
    queue: str | None = None
    rights: Annotated[
        InstanceOf[Rights] | None,
        BeforeValidator(
            lambda given: Rights.from_json(given) if isinstance(given, dict) else given
        ),
    ] = None
    needs: Annotated[Sequence[str], BeforeValidator(lambda given: given or INDIVISIBLE)] = ()
    waiting_for: str | None = None
    created_at: datetime

    @property
    def account(self) -> Account:
        return Account(self.id, self.user, tuple(self.ancestors))

    @property
    def log_fields(self) -> dict[str, str]:
        return {"run_id": self.id, "user": self.user}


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
    detail: dict[str, Any]
    partial: str | None = Field(None, exclude_if=_is_none)
    """What it has written so far, while it runs."""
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
    waiting_for: str | None = Field(None, exclude_if=_is_none)
    """The question of a waiting run, or why no process takes a queued one."""


class CreatedRun(RunState):
    created_at: datetime


class Progress(BaseModel):
    total_nodes: int
    done_nodes: int
    """Completed or skipped."""
    running_nodes: int
    failed_nodes: int
    percent: int


class RunProgress(ExplainedState):
    progress: Progress
    last_event: str | None
    updated_at: datetime
    error: str | None = Field(None, exclude_if=_is_none)


class ListedRun(RunState):
    task: str
    """Its beginning."""
    kind: str
    mode: str
    usd_estimate: float
    billed: float = 0
    unconfirmed: float = 0
    unpriced_calls: int = 0
    created_at: datetime
    updated_at: datetime
    error_code: str | None = Field(None, exclude=True)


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


class RunResult(ExplainedState):
    merged_output: str | None
    summary: str
    artifacts: list[ListedArtifact]
    cost: Spend
    data: dict[str, Any]
    error: str | None = Field(None, exclude_if=_is_none)
    error_code: str | None = Field(None, exclude_if=_is_none)
    raw_outputs: list[RawOutput] | None = Field(None, exclude_if=_is_none)


class RunDetail(ExplainedState):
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
    data: dict[str, Any]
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
