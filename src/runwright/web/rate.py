"""One count of each user's HTTP requests, for the page and for MCP."""

import math
import time
from typing import NamedTuple

from limits import RateLimitItemPerMinute
from limits.aio.storage import MemoryStorage
from limits.aio.strategies import FixedWindowRateLimiter


class TooFast(NamedTuple):
    message: str
    headers: dict[str, str]


class RateLimit:
    def __init__(self, per_minute: int) -> None:
        self._rate = RateLimitItemPerMinute(per_minute)
        self._limiter = FixedWindowRateLimiter(MemoryStorage())

    async def count(self, user: str) -> TooFast | None:
        """What to refuse this request with, if it is one too many."""
        if await self._limiter.hit(self._rate, user):
            return None
        window = await self._limiter.get_window_stats(self._rate, user)
        wait = max(1, math.ceil(window.reset_time - time.time()))
        message = f"More than {self._rate.amount} requests a minute. Try again in {wait} s."
        return TooFast(message, {"Retry-After": str(wait)})
