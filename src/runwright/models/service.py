"""The one way to call a model: under the ledger, with retries and other models to fall back on."""

import asyncio
import contextlib
from collections.abc import Sequence

from runwright.errors import InvalidInput, Unavailable
from runwright.models.accounts import Account, DailySpend
from runwright.models.catalogue import Catalogue, ModelInfo
from runwright.models.chat import (
    BYTES_PER_TOKEN,
    BudgetExceeded,
    ModelFailed,
    Notify,
    Prompt,
    Reply,
    ignore_event,
)
from runwright.models.completion import Usage, read_reply, read_usage
from runwright.models.ledger import Cost, Ledger, Order
from runwright.models.picker import Needs, Pick, pick_locally
from runwright.models.prices import Price, to_nanos, to_usd
from runwright.models.provider import Fault, Provider
from runwright.models.request import request_body
from runwright.models.retries import retrying
from runwright.models.smart_spawn import SmartSpawn
from runwright.models.spending import spend_by_day
from runwright.settings import Settings
from runwright.settings.models import MIN_OUTPUT_TOKENS
from runwright.store.database import Database

JSON_HEADERS = {"Content-Type": "application/json"}


class Models:
    def __init__(self, settings: Settings, db: Database) -> None:
        self._settings = settings
        self._db = db
        self._ledger = Ledger(settings, db.quick)
        self.provider = Provider(settings)
        self.catalogue = Catalogue(settings, self.provider)
        url = settings.smart_spawn_api_url
        self.smart_spawn = SmartSpawn(url, settings.smart_spawn_timeout) if url else None

    async def pick(
        self, needs: Needs, count: int = 1, *, spares: int = 0, notify: Notify = ignore_event
    ) -> list[Pick]:
        """At least one model and at most `count + spares`, best first."""
        picks = await self._pick_remotely(needs, count, notify)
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
    ) -> Reply:
        """The answer of the first of `models` that gives one within the node timeout.

        Raises `BudgetExceeded` if money was what stood in the way, else `ModelFailed`.
        Cancelling aborts the request.
        """
        problems: list[str] = []
        over_budget = None
        failure = ModelFailed
        seconds = self._settings.node_timeout_seconds
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for model in models:
                    if problems or over_budget:
                        await notify("fallback", f"Trying {model} instead")
                    try:
                        info = await self.catalogue.get(model)
                        with_retries = retrying(self._settings, model, notify)
                        return await with_retries(self._attempt, account, info, prompt, label)
                    except BudgetExceeded as refusal:
                        over_budget = refusal
                    except (Fault, InvalidInput) as fault:
                        problems.append(f"{model}: {str(fault).rstrip('.')}.")
                        if isinstance(fault, Fault) and failure is ModelFailed:
                            failure = fault.kind
                raise over_budget or failure(" ".join(problems))
        problems.append(f"Timed out: no answer in {seconds:g} s (NODE_TIMEOUT_SECONDS).")
        raise ModelFailed(" ".join(problems))

    async def spending(self, user: str, days: int | None = 30) -> list[DailySpend]:
        """By UTC day and model, oldest first."""
        return await self._db.read(spend_by_day, user, days)

    async def aclose(self) -> None:
        await self.provider.aclose()
        if self.smart_spawn:
            await self.smart_spawn.aclose()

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

    async def _attempt(
        self, account: Account, model: ModelInfo, prompt: Prompt, label: str | None
    ) -> Reply:
        assert model.highest_price is not None
        price, limit = model.highest_price, self._output_limit(model, prompt)
        hold = await self._ledger.reserve(
            Order(account, label, model.id, price, prompt.most_tokens, limit)
        )
        cost = None
        try:
            content = request_body(model, prompt, hold.max_tokens)
            body = await self.provider.request(
                "POST", "/chat/completions", content=content, headers=JSON_HEADERS
            )
            cost = _cost(read_usage(body), price)
        except Fault as fault:
            cost = None if fault.maybe_billed else Cost(0)
            raise
        finally:
            await self._ledger.settle(hold, cost)
        reply = read_reply(model.id, body)
        cost = cost or Cost(hold.nanos)
        reply.prompt_tokens, reply.completion_tokens = cost.prompt_tokens, cost.completion_tokens
        reply.cost_usd = to_usd(cost.nanos)
        return reply

    def _output_limit(self, model: ModelInfo, prompt: Prompt) -> int:
        limits = [prompt.max_tokens or self._settings.max_output_tokens, model.max_output_tokens]
        if model.context_tokens:
            room = model.context_tokens - prompt.size // BYTES_PER_TOKEN
            limits.append(max(room, model.context_tokens // 8))
        return max(MIN_OUTPUT_TOKENS, min(limit for limit in limits if limit is not None))


def _cost(usage: Usage | None, price: Price) -> Cost | None:
    if usage is None:
        return None
    tokens = usage.prompt_tokens, usage.completion_tokens
    return Cost(price.nanos(*tokens) if usage.cost is None else to_nanos(usage.cost), *tokens)
