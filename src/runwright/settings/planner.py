"""The planner's model, and how much it is shown."""

from pydantic import Field

from runwright.settings.group import CommaList, SettingsGroup


class PlannerSettings(SettingsGroup):
    planner_model: CommaList = Field(
        [], description="The planner's model, then any to fall back on. Unset: picked."
    )
    planner_result_limit: int = Field(
        6000, ge=1000, description="Bytes of a result that the planner's model sees whole."
    )
    planner_history_limit: int = Field(
        30_000, ge=4000, description="Bytes of earlier steps in a request to the planner's model."
    )
    planner_calls_per_reply: int = Field(
        32, ge=1, description="Function calls in one reply of the planner's model."
    )
