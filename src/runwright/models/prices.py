"""Prices, what a call used, and the ledger's unit of money."""

import math
from collections.abc import Mapping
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

    def times(self, factor: float) -> "Price":
        return Price(**{name: usd * factor for name, usd in self.model_dump().items()})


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
    """The user's own key at the model's host paid for it, and `cost` is only OpenRouter's fee."""

    @classmethod
    def read(cls, reported: object) -> Self | None:
        try:
            return cls.model_validate(reported) if reported else None
        except ValidationError:
            return None

    @property
    def tokens(self) -> tuple[int, int]:
        """Of the prompt and of the output. Some servers count reasoning only in the total."""
        prompt = self.prompt or 0
        return prompt, max(self.completion or 0, (self.total or 0) - prompt)

    def nanos(self, price: Price | None = None) -> int | None:
        """The cost, if this tells it. Servers that don't count tokens send zeros."""
        if self.cost is not None and not self.is_byok:
            return to_nanos(self.cost)
        fee = to_nanos(self.cost or 0)
        if self.is_byok and self.upstream_cost is not None:
            return fee + to_nanos(self.upstream_cost)
        counted = self.prompt and self.completion is not None
        return fee + price.nanos(*self.tokens) if price and counted else None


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
