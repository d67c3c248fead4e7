"""The planner's model, and how much it is shown."""

from typing import Annotated, Literal

from pydantic import Field

from runwright.settings.group import AnyCase, CommaList, SettingsGroup


class PlannerSettings(SettingsGroup):
    planner_model: CommaList = Field(
        [], description="The planner's model, then any to fall back on. Unset: picked."
    )
    planner_protocol: Annotated[Literal["auto", "tools", "code"], AnyCase] = Field(
        "auto", description="Native tool calls, or fenced code in plain text. auto changes over."
    )
    planner_result_limit: int | None = Field(
        None,
        ge=1000,
        description="Bytes of a result that the planner's model sees whole. "
        "Unset: a third of the history limit.",
    )
    planner_history_limit: int | None = Field(
        None,
        ge=4000,
        description="Most bytes of earlier steps in a request to the planner's model. "
        "Unset: by its context and the budget.",
    )
    planner_calls_per_reply: int = Field(
        32, ge=1, description="Function calls in one reply of the planner's model."
    )
