"""Limits of saved tools and schedules. A saved tool may be a notebook, and is called in a run."""

from pydantic import ByteSize, Field

from runwright.settings.group import MIB
from runwright.settings.models import MAX_USD
from runwright.settings.notebooks import DocumentSettings
from runwright.settings.runs import RunSettings


# With some caches, mypy finds a clash between names that pydantic's plugin has added to the bases.
class SavedSettings(RunSettings, DocumentSettings):  # type: ignore[misc, unused-ignore]
    list_saved_tools: bool = Field(
        False, description="Also offer each saved tool as an MCP tool, named saved_NAME."
    )
    saved_timeout: float = Field(
        300, gt=0, description="Seconds for a saved tool whose file names no timeout."
    )
    saved_state_limit: ByteSize = Field(ByteSize(MIB), gt=0, description="A saved tool's state.")
    saved_files_limit: ByteSize = Field(
        ByteSize(16 * MIB), description="The files that are kept of a saved tool's run."
    )
    recorded_runs: int = Field(
        50, ge=0, description="A tool's runs of each kind that keep what they read, for tests."
    )
    max_saved_tools: int = Field(500, ge=0, description="One user's saved tools.")
    max_saved_versions: int = Field(1000, ge=1, description="Versions of one saved tool.")
    max_saved_depth: int = Field(
        4, ge=1, description="Saved tools in a chain that call each other."
    )
    max_schedules: int = Field(1000, ge=0, description="One user's schedules.")
    max_firings_per_day: int = Field(
        500_000, ge=0, description="Ticks of all of one user's schedules, each on its busiest day."
    )
    max_usd_per_firing: float = Field(
        0.25, ge=0, le=MAX_USD, description="What a firing may spend, unless its schedule says."
    )
    max_schedule_failures: int | None = Field(
        None, ge=1, description="Failed firings in a row that pause a schedule. Unset: none do."
    )
    event_limit: ByteSize = Field(ByteSize(5 * MIB), gt=0, description="The body of a webhook.")
    max_waiting_events: int = Field(
        10_000, ge=1, description="One schedule's events that have yet to be handled."
    )
