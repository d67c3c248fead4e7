"""Prices, usage and costs. The ledger counts money in nanos, or billionths of a dollar."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from runwright.settings.models import MAX_USD

NANOS_PER_USD = 10**9
MILLION = 10**6
MAX_TOKEN_COUNT = 10**9


def to_nanos(usd: float) -> int:
    return math.ceil(Decimal(f"{usd:.12f}") * NANOS_PER_USD)


def to_usd(nanos: int | Decimal) -> float:
    return int(nanos) / NANOS_PER_USD


def format_usd(usd: float) -> str:
    """Formats an amount with cents, and with more digits if a small amount needs them."""
    whole, _, fraction = f"{usd:.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


class Price(BaseModel, frozen=True):
    """USD per million tokens, and for each request."""

    prompt: float = 0
    completion: float = 0
    request: float = 0

    def nanos(self, prompt_tokens: int, completion_tokens: int) -> int:
        tokens = prompt_tokens * self.prompt + completion_tokens * self.completion
        return to_nanos(self.request + tokens / MILLION)

    def times(self, factor: float) -> "Price":
        return Price(**{name: usd * factor for name, usd in self.model_dump().items()})


@dataclass(frozen=True)
class Cost:
    """What a call cost, in billionths of a dollar, and the tokens that it used."""

    nanos: int
    prompt_tokens: int = 0
    completion_tokens: int = 0


def _count(*names: str) -> Any:
    return Field(None, ge=0, le=MAX_TOKEN_COUNT, validation_alias=AliasChoices(*names))


def _usd(*names: str | AliasPath) -> Any:
    return Field(None, ge=0, le=MAX_USD, validation_alias=AliasChoices(*names))


class Usage(BaseModel):
    """A reply's `usage`, or OpenRouter's record of the call."""

    prompt: int | None = _count("prompt_tokens", "native_tokens_prompt")
    completion: int | None = _count("completion_tokens", "native_tokens_completion")
    total: int | None = _count("total_tokens")
    cost: float | None = _usd("cost", "total_cost")
    upstream_cost: float | None = _usd(
        AliasPath("cost_details", "upstream_inference_cost"), "upstream_inference_cost"
    )
    is_byok: bool | None = None
    """Whether the user's own key at the model's host paid. `cost` is then OpenRouter's fee."""

    @classmethod
    def read(cls, reported: object) -> Self | None:
        try:
            return cls.model_validate(reported) if reported else None
        except ValidationError:
            return None

    def to_cost(self, price: Price | None = None) -> Cost | None:
        """Returns the reported cost, else that of the tokens at `price`, else None."""
        prompt = self.prompt or 0
        # Some servers count reasoning only in the total.
        tokens = prompt, max(self.completion or 0, (self.total or 0) - prompt)
        reported = to_nanos(self.cost or 0)
        if self.cost is not None and not self.is_byok:
            return Cost(reported, *tokens)
        if self.is_byok and self.upstream_cost is not None:
            return Cost(reported + to_nanos(self.upstream_cost), *tokens)
        is_counted = prompt and self.completion is not None  # Servers that don't count send zeros.
        return Cost(reported + price.nanos(*tokens), *tokens) if price and is_counted else None


def listed_prices(pricing: Mapping[str, Any]) -> tuple[Price, Price] | None:
    """Reads the usual and the highest price from OpenRouter's `pricing`. None if it can't."""
    overrides = pricing.get("overrides") or []
    try:
        tiers = [pricing, *overrides]
        usual = Price(
            prompt=_amount(pricing["prompt"], MILLION),
            completion=_amount(pricing["completion"], MILLION),
            request=_amount(pricing.get("request") or 0, 1),
        )

        def highest(scale: int, *names: str) -> float:
            return max(_amount(tier.get(name) or 0, scale) for tier in tiers for name in names)

        return usual, Price(
            prompt=highest(MILLION, "prompt", "input_cache_write"),
            completion=highest(MILLION, "completion", "internal_reasoning"),
            request=highest(1, "request"),
        )
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
        return None


def _amount(listed: object, scale: int) -> float:
    amount = float(Decimal(str(listed)) * scale)
    if not 0 <= amount <= MILLION:
        raise ValueError(listed)
    return amount
