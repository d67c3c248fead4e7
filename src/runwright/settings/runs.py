"""Limits of runs."""

from pydantic import ByteSize, Field

from runwright.settings.approvals import GateSettings
from runwright.settings.group import MIB
from runwright.settings.models import MAX_USD, ModelSettings
from runwright.settings.sandbox import SandboxSettings


class RunSettings(ModelSettings, GateSettings, SandboxSettings):
    max_usd_per_run: float = Field(
        5,
        ge=0,
        le=MAX_USD,
        validation_alias="MAX_USD_PER_RUN",
        description="What a run may spend, and the most that its max_usd may be.",
    )
    max_parallel_runs: int = Field(
        8, ge=1, validation_alias="MAX_PARALLEL_RUNS", description="Runs at once in one process."
    )
    max_parallel_nodes_per_run: int = Field(
        5,
        ge=1,
        validation_alias="MAX_PARALLEL_NODES_PER_RUN",
        description="Nodes of one run at once.",
    )
    node_timeout_seconds: float = Field(
        180,
        gt=0,
        validation_alias="NODE_TIMEOUT_SECONDS",
        description="Seconds for a node's model call, retries included.",
    )
    run_timeout_seconds: float = Field(
        1800,
        gt=0,
        validation_alias="RUN_TIMEOUT_SECONDS",
        description="Seconds for a run. Time in the queue doesn't count.",
    )
    task_limit: ByteSize = Field(ByteSize(MIB), gt=0, description="Size of a task.")
    max_nodes: int = Field(64, ge=8, description="Nodes in a run's graph.")
    max_run_depth: int = Field(2, ge=0, description="Depth of runs started by code.")
    max_run_attempts: int = Field(
        50, ge=1, description="Times that a run may lose its process before it is given up."
    )
    keep_runs_days: float = Field(30, gt=0, description="Days to keep a schedule's ended firings.")
    serve_runs: bool = Field(
        True, description="Take runs from the queue. Off: leave them to `runwright worker`."
    )
    queue_poll_seconds: float = Field(
        0.25, gt=0, description="How often to look for runs whose process has died."
    )
