"""Accounts of the ledger, and what they have spent."""

from dataclasses import dataclass
from datetime import date

from pydantic import BaseModel


@dataclass(frozen=True)
class Account:
    id: str
    user: str
    ancestors: tuple[str, ...] = ()
    """The accounts that also pay, outermost first."""


class Spend(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    usd_estimate: float = 0
    """Never less than the bill: a call whose cost isn't known counts at its worst case."""
    usd_reserved: float = 0
    """The part of the estimate that is held for calls in flight, or lost in a crash."""


class DailySpend(BaseModel):
    day: date
    model: str
    calls: int
    prompt_tokens: int
    completion_tokens: int
    usd: float
