"""Prices, and the ledger's unit of money."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

NANOS_PER_USD = 10**9
MILLION = 10**6


def to_nanos(usd: float) -> int:
    return math.ceil(Decimal(f"{usd:.12f}") * NANOS_PER_USD)


def to_usd(nanos: int | Decimal) -> float:
    return int(nanos) / NANOS_PER_USD


def format_usd(usd: float) -> str:
    """At least cents, and as many more digits as a small amount needs."""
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


def listed_prices(pricing: Mapping[str, Any]) -> tuple[Price, Price] | None:
    """The usual and the highest price in OpenRouter's `pricing`. None if either is unknown."""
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
