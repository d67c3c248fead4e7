"""Settles calls of unknown cost from OpenRouter's records, which frees the rest of their budget.

A record appears some time after its call has ended, so a missing record is asked for again, ever
less often. The next process that calls a model or reads spending takes up any calls that this one
leaves unsettled.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from datetime import timedelta

from runwright.clock import now
from runwright.concurrency import TaskSet
from runwright.errors import Unavailable
from runwright.models.faults import Fault
from runwright.models.ledger import Ledger, UnconfirmedCharge
from runwright.models.prices import Cost, Usage
from runwright.models.provider import Provider

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.25
BACKGROUND_ROUNDS = 11  # About eight minutes in all.
ROUND_SECONDS = 5
REQUESTS_AT_ONCE = 8


class Settlement:
    def __init__(self, ledger: Ledger, provider: Provider, longest_call: float) -> None:
        self._ledger = ledger
        self._provider = provider
        self._longest_call = timedelta(seconds=longest_call)
        self._asked: dict[str, tuple[float, float]] = {}
        """By charge: when its record was last asked for, and the pause before the next try."""
        self._tasks = TaskSet()
        self._background: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._rounds: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, user: str, longest_pause: float = math.inf) -> bool:
        """Tries once to settle a user's unconfirmed charges. Returns whether there were any."""
        if not self._provider.configured:
            return False
        charges = await self._ledger.unconfirmed(user, self._provider.id, self._longest_call)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ROUND_SECONDS), self._rounds[user]:
                await asyncio.gather(*(self._settle(each, longest_pause) for each in charges))
        return bool(charges)

    def start(self, user: str) -> None:
        """Settles a user's charges in the background, until none is left or the rounds run out."""
        if earlier := self._background.get(user):
            earlier.cancel()
        self._background[user] = self._tasks.start(self._repeat(user))

    def start_once(self, user: str) -> None:
        """Takes up the charges that earlier processes left, the first time that a user calls."""
        if user not in self._background:
            self.start(user)

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def _repeat(self, user: str) -> None:
        try:
            for round in range(BACKGROUND_ROUNDS):
                if not await self.run(user):
                    return
                await asyncio.sleep(FIRST_PAUSE_SECONDS * 2**round)
        except Unavailable as error:
            logger.warning("Calls stay unconfirmed for now: %s", error)

    async def _settle(self, charge: UnconfirmedCharge, longest_pause: float) -> None:
        async with self._slots:
            asked_at, pause = self._asked.get(charge.id, (-math.inf, 0))
            if time.monotonic() - asked_at < min(pause, longest_pause):
                return
            age = (now() - charge.created_at - self._longest_call).total_seconds()
            self._asked[charge.id] = time.monotonic(), max(FIRST_PAUSE_SECONDS, 2 * pause, age / 2)
            cost = await self._recorded_cost(charge.generation_id)
        if cost:
            await self._ledger.confirm(charge, cost)
            self._asked.pop(charge.id, None)

    async def _recorded_cost(self, generation_id: str) -> Cost | None:
        try:
            reply = await self._provider.request("GET", "/generation", params={"id": generation_id})
        except Fault:
            return None
        usage = Usage.read(reply.get("data"))
        return usage.to_cost() if usage else None
