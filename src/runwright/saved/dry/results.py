"""The results of testing a tool."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from runwright.gate.results import OMIT_IF_NONE
from runwright.json_values import JsonObject

OMIT_IF_EMPTY: Any = Field([], exclude_if=lambda items: not items)


class _DryModel(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)


class HeldWrite(_DryModel):
    """A write that a dry run held back. For an HTTP request, these are its host and method."""

    server: str
    tool: str
    arguments: JsonObject
    """Credentials are redacted, and each argument is cut after 5,000 characters."""


class Comparison(_DryModel):
    """How some code does on the input of one past run."""

    run_id: str
    started_at: datetime
    status: str
    """How that run ended then."""
    success: bool
    """Whether the code succeeds on its input now."""
    same: bool
    """Whether its writes, and its result or error, are as they were."""
    differences: list[str]
    notes: list[str] = OMIT_IF_EMPTY
    """What could not be reproduced."""


class DryRunResult(_DryModel):
    """What a tool would do. Against past runs, `result` and `writes` are those of the newest."""

    success: bool
    """Whether the code ran to its end, and with `runs` whether it did on all of them."""
    result: Any = None
    error: str | None = None
    stopped: str | None = OMIT_IF_NONE
    """How far the code got, if its error may come from the dry run and not from the code."""
    writes: list[HeldWrite] = []
    already_sent: list[HeldWrite] = OMIT_IF_EMPTY
    """The writes that an earlier run has made, and that wouldn't be sent again."""
    problems: list[str] = []
    """What the type check found."""
    logs: str = Field("", exclude_if=lambda text: not text)
    notes: list[str] = OMIT_IF_EMPTY
    runs: list[Comparison] | None = OMIT_IF_NONE
