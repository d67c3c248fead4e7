"""Accounts of the ledger, and what they have spent."""

from dataclasses import dataclass
from datetime import date

from pydantic import BaseModel, computed_field

from runwright.models.prices import format_usd

NO_BUDGET_BINDS = (
    "No budget binds: a model with no known price was taken to be free. If it isn't, state its "
    "price in RUNWRIGHT_MODEL_PRICES."
)


@dataclass(frozen=True)
class Account:
    """The budget that a call is charged to, such as a run's."""

    id: str
    user: str
    ancestors: tuple[str, ...] = ()
    """The accounts that also pay, outermost first."""


class Spend(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    usd_estimate: float = 0
    """The sum of `billed` and `unconfirmed`, which is never less than the bill."""
    usd_reserved: float = 0
    """The part of `unconfirmed` that is held for calls in flight, or lost in a crash."""
    billed: float = 0
    """USD for calls whose cost or tokens the provider has reported."""
    unconfirmed: float = 0
    """USD for the other calls, at their worst case."""
    unpriced_calls: int = 0
    """Calls to models with no known price. No budget binds those."""

    def describe(self, max_usd: float | None = None) -> str:
        """Words the amounts, as in "$0.02 of $5.00, and up to $0.06 unconfirmed"."""
        text = format_usd(self.billed)
        if self.unpriced_calls:
            text += " (unpriced: no budget binds)"
        elif max_usd is not None:
            text += f" of {format_usd(max_usd)}"
        if self.usd_reserved:
            text += f", {format_usd(self.usd_reserved)} reserved"
        if self.unconfirmed > self.usd_reserved:
            text += f", and up to {format_usd(self.unconfirmed - self.usd_reserved)} unconfirmed"
        return text


class DailySpend(BaseModel):
    day: date
    model: str
    calls: int
    prompt_tokens: int
    completion_tokens: int
    usd: float
    """`billed` and `unconfirmed` together."""
    unconfirmed: float = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def billed(self) -> float:
        return round(self.usd - self.unconfirmed, 9)
