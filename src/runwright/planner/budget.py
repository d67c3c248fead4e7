"""A task's hard limits, and how much of them it has used. Users import `Budget` from here."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, with_config

from runwright.errors import InvalidInput

Limit = Literal["max_steps", "max_tool_calls", "max_code_runs", "max_llm_cost_usd"]


@with_config(ConfigDict(extra="forbid"))
@dataclass
class Budget:
    """Hard limits."""

    max_steps: int = 10
    max_tool_calls: int = 30
    max_code_runs: int = 5
    max_llm_cost_usd: float = 0.50

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_money = name == "max_llm_cost_usd"
            if not (isinstance(value, int | float if is_money else int) and value >= 0):
                kind = "an amount" if is_money else "a whole number"
                raise InvalidInput(f"{name} must be {kind} of 0 or more, not {value!r}.")

    def exceeded(self, limit: Limit) -> str:
        return (
            f"Budget exceeded: {limit} is {getattr(self, limit):g}. "
            "Raise it, or continue the task with a new budget."
        )


class BudgetUsage(BaseModel, defer_build=True):
    steps_taken: int
    tool_calls: int
    code_runs: int
    estimated_llm_cost_usd: float
    max_steps: int
    max_tool_calls: int
    max_code_runs: int
    max_llm_cost_usd: float
    exhausted: dict[Limit, bool]
    """Which limits are used up. A task can use one up exactly, and still succeed."""
