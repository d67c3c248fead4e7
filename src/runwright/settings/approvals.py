"""Which calls wait for a person, and for how long."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from runwright.settings.group import KIB, MIB, AnyCase, CommaList, SettingsGroup
from runwright.settings.tools import ToolSettings

ConfirmMode = Annotated[Literal["off", "writes", "all"], AnyCase]
CONFIRM_MODES = ("off", "writes", "all")
"""From the least strict to the most."""
DAY = 86_400


class ApprovalSettings(SettingsGroup):
    confirm: ConfirmMode = Field(
        "writes", description="Which calls wait for a person. writes: all not known to only read."
    )
    confirm_tools: CommaList = Field(
        [], description="Tools that wait whatever --confirm says: SERVER.TOOL globs."
    )
    approval_ttl: float = Field(
        7 * DAY, gt=0, le=3650 * DAY, description="Seconds until no answer counts as a denial."
    )
    max_waiting_runs: int = Field(
        32, ge=0, description="Runs that wait with their code alive. More are replayed later."
    )
    approval_hold: float | None = Field(
        None, ge=0, description="Seconds that a run waits with its code alive. Unset: no limit."
    )
    replay_wait: float = Field(
        2,
        gt=0,
        description="Seconds that a new write waits for the code to repeat its earlier ones.",
    )
    elicitation_timeout: float = Field(
        120, ge=0, description="Seconds that a host's own dialog may stay open. 0 opens none."
    )
    approval_wait: float = Field(
        10,
        ge=0,
        description="Seconds to answer elsewhere before an agent is told that a call waits.",
    )
    max_approvals_per_user: int = Field(1000, ge=1, description="One user's calls that wait.")
    approval_size_limit: ByteSize = Field(
        ByteSize(2 * MIB), ge=KIB, description="The arguments of a call that waits."
    )


class GateSettings(ApprovalSettings, ToolSettings):
    """What the tools service and its gate read."""
