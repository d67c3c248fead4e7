"""Picks models and calls them, under the ledger, with retries and fallbacks."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from runwright.errors import InvalidInput, Unavailable
from runwright.models.accounts import Account, DailySpend
from runwright.models.attempt import (
    MAX_LIMITS_USED_UP,
    MIN_TOKENS_WITH_REASONING,
    Attempts,
    ModelCall,
)
from runwright.models.catalogue import Catalogue
from runwright.models.chat import BudgetExceeded, ModelReply, Notify, OnText, Prompt, ignore_event
from runwright.models.faults import Fault, each_cause_once, failure
from runwright.models.ledger import Ledger, open_account
from runwright.models.picker import Needs, Pick, in_band, pick_locally
from runwright.models.provider import Provider, retrying
from runwright.models.settlement import Settlement
from runwright.models.smart_spawn import SmartSpawn
from runwright.models.spending import spend_by_day
from runwright.settings.models import ModelSettings
from runwright.store.database import Database

TEST_TASK = "Reply with the one word OK."
TEST_MAX_USD = 0.10
IDLE_SHARE = 1 / 3
"""The share of the node timeout that a silent model gets, so that two fallbacks have theirs."""


class Models:
    def __init__(
        self, settings: ModelSettings, db: Database, home: Path, node_timeout: float
    ) -> None:
        self._settings = settings
        self._db = db
        self._node_timeout = node_timeout
        self.provider = Provider(settings)
        self.catalogue = Catalogue(settings, self.provider, home)
        ledger = Ledger(db, settings.max_usd_per_day)
        self._settlement = Settlement(ledger, self.provider, node_timeout)
        self._attempts = Attempts(settings, self.provider, ledger, self._settlement)
        url = settings.smart_spawn_api_url
        self.smart_spawn = SmartSpawn(url, settings.smart_spawn_timeout) if url else None

    async def pick(
        self, needs: Needs, count: int = 1, *, spares: int = 0, notify: Notify = ignore_event
    ) -> list[Pick]:
        """Picks at least one model and at most `count + spares`, best first."""
        picks = await self._default_pick(needs)
        if picks and count == 1:
            return picks
        picks = picks or await self._pick_remotely(needs, count, notify)
        try:
            local = pick_locally(await self.catalogue.all(), needs, count + spares + len(picks))
        except Unavailable:
            if not picks:
                raise
            local = []
        taken = {pick.model for pick in picks}
        return [*picks, *(pick for pick in local if pick.model not in taken)][: count + spares]

    async def complete(
        self,
        account: Account,
        models: Sequence[str],
        prompt: Prompt,
        *,
        label: str | None = None,
        notify: Notify = ignore_event,
        on_text: OnText | None = None,
        on_fallback: Callable[[str], Awaitable[None]] | None = None,
    ) -> ModelReply:
        """Returns the answer of the first of `models` that gives one within the node timeout.

        Raises `BudgetExceeded` if a budget refused a call, and otherwise `ModelFailed`. Cancelling
        aborts the request. `on_fallback` is given each model that is asked in place of another.
        """
        call = ModelCall(account, label, prompt, notify, on_text)
        seconds = self._node_timeout
        idle_seconds = self._settings.model_idle_timeout or seconds * IDLE_SHARE
        faults: dict[str, Fault] = {}
        over_budget, model = None, models[0]
        dropped: list[tuple[str, str]] = []
        deadline = time.monotonic() + seconds
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for number, model in enumerate(models, start=1):
                    if dropped:
                        cause = each_cause_once(dropped[-1:])
                        await notify("fallback", f"{cause} Trying {model} instead")
                        if on_fallback:
                            await on_fallback(model)
                    # The last model has no fallback, so it gets all the time that is left.
                    call.idle_seconds = idle_seconds if number < len(models) else None
                    try:
                        reply = await self._ask(model, call, deadline)
                        reply.dropped = each_cause_once(dropped)
                        return reply
                    except BudgetExceeded as refusal:
                        over_budget = refusal
                    except InvalidInput as error:
                        faults[model] = Fault(str(error), fix="")
                    except Fault as fault:
                        faults[model] = fault
                        if call.limits_used_up >= MAX_LIMITS_USED_UP:
                            break  # Other models would be paid to run into the same limit.
                    why = str(faults.get(model, "the budget has no room for it"))
                    dropped.append((model, f"{why.rstrip('.')}."))
                raise over_budget or failure(faults)
        fix = "Raise NODE_TIMEOUT_SECONDS, lower reasoning_effort, or name a faster model."
        raise failure(faults | {model: Fault(f"timed out, with no answer in {seconds:g} s", fix)})

    async def test_call(self, user: str) -> ModelReply:
        """Makes one tiny real call to the model that a run would get, on the daily budget."""
        (pick,) = await self.pick(Needs(TEST_TASK))
        account = Account(f"test-{uuid.uuid4().hex}", user)
        await self._db.write(open_account, account, TEST_MAX_USD)
        prompt = Prompt(
            [{"role": "user", "content": TEST_TASK}],
            max_tokens=MIN_TOKENS_WITH_REASONING,
            reasoning_effort="none",
        )
        return await self.complete(account, [pick.model], prompt)

    async def spending(self, user: str, days: int | None = 30) -> list[DailySpend]:
        """Returns a user's spending by UTC day and model, oldest first."""
        await self._settlement.run(user)
        return await self._db.read(spend_by_day, user, days)

    async def aclose(self) -> None:
        await self._settlement.aclose()
        await self.provider.aclose()

    async def _default_pick(self, needs: Needs) -> list[Pick]:
        """Picks the default model, unless `needs` wants a cheaper one or another band."""
        if not self._settings.default_model or needs.cheaper_than:
            return []
        try:
            model = await self.catalogue.get(self._settings.default_model)
        except InvalidInput as error:
            raise Unavailable(f"RUNWRIGHT_DEFAULT_MODEL can't be used. {error}") from None
        fits = needs.band == "medium" or model.price_is_assumed or in_band(model, needs.band)
        return [Pick(model=model.id, reason="the default model")] if fits else []

    async def _pick_remotely(self, needs: Needs, count: int, notify: Notify) -> list[Pick]:
        # Smart Spawn can't be asked for tool support.
        if self.smart_spawn is None or needs.tools:
            return []
        try:
            picks = {}
            for pick in await self.smart_spawn.pick(needs, count):
                model = (await self.catalogue.get(pick.model)).id
                picks[model] = Pick(model=model, reason=pick.reason)
        except (Unavailable, InvalidInput) as error:
            await notify("smart_spawn_fallback", f"Picking locally. {error}")
            return []
        return list(picks.values())[:count]

    async def _ask(self, model: str, call: ModelCall, deadline: float) -> ModelReply:
        info = await self.catalogue.get(model)
        if info.on_ollama:
            context = await self.catalogue.context_tokens(model)
            info = info.model_copy(update={"context_tokens": context})
        with_retries = retrying(self._settings, model, call.notify, deadline - time.monotonic())
        return await with_retries(self._attempts.make, info, call)
