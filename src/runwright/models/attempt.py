"""Makes one attempt at one model: reserves the money, sends the request and books the cost."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from dataclasses import dataclass
from urllib.parse import urlsplit

from runwright import tracing
from runwright.errors import RunwrightError
from runwright.models import ollama
from runwright.models.accounts import Account
from runwright.models.catalogue import ModelInfo
from runwright.models.chat import (
    BYTES_PER_TOKEN,
    BudgetExceeded,
    ModelReply,
    Notify,
    OnText,
    Prompt,
)
from runwright.models.completion import Completion
from runwright.models.faults import Fault, LimitUsedUp, MemberRefused
from runwright.models.ledger import Hold, Ledger, PlannedCall
from runwright.models.prices import Cost, Price, to_usd
from runwright.models.provider import Provider
from runwright.models.reasoning import ROOM
from runwright.models.request import history_for, refused_member, request_body
from runwright.models.settlement import Settlement
from runwright.settings.models import MIN_OUTPUT_TOKENS, Effort, ModelSettings
from runwright.unicode import utf8_json

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 0.2
BYOK_FACTOR = 1.05  # OpenRouter's fee comes on top of the host's prices.
MIN_TOKENS_WITH_REASONING = 1280
MAX_LIMITS_USED_UP = 2


@dataclass
class ModelCall:
    """One prompt, and the state that its attempts share."""

    account: Account
    label: str | None
    prompt: Prompt
    notify: Notify
    on_text: OnText | None
    idle_seconds: float | None = None
    shown: str = ""
    """The text that `on_text` was last given."""
    limits_used_up: int = 0
    """How many attempts never got past their reasoning. After one, the lowest effort is used."""


class Attempts:
    def __init__(
        self, settings: ModelSettings, provider: Provider, ledger: Ledger, settlement: Settlement
    ) -> None:
        self._settings = settings
        self._provider = provider
        self._ledger = ledger
        self._settlement = settlement
        # These facts are learnt from replies, since no list of models has them.
        self._refused: defaultdict[str, set[str]] = defaultdict(set)
        self._found_to_reason: set[str] = set()
        self._has_byok = False

    async def make(self, model: ModelInfo, call: ModelCall) -> ModelReply:
        """Returns a model's reply, or raises `Fault`. A refused optional member is left out."""
        context = model.context_tokens
        if model.on_ollama and context and call.prompt.most_tokens >= context:
            messages = history_for(model.id, call.prompt.messages)
            await ollama.check_fit(self._provider, model.id, messages, call.prompt.tools, context)
        while True:
            with contextlib.suppress(MemberRefused):  # That try was free, so try again at once.
                return await self._make_in_span(model, call)

    async def _make_in_span(self, model: ModelInfo, call: ModelCall) -> ModelReply:
        """Records the attempt by OpenTelemetry's conventions for generative AI."""
        api = "openrouter" if model.price_is_listed else "ollama" if model.on_ollama else "openai"
        asked = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": api,
            "gen_ai.request.model": model.id,
            "server.address": urlsplit(self._provider.url).hostname,
        }
        with tracing.span(f"chat {model.id}", asked, "CLIENT") as span:
            reply = await self._make(model, call)
            ending = "length" if reply.cut_off else "tool_calls" if reply.tool_calls else "stop"
            answered: tracing.Attributes = {
                "gen_ai.response.finish_reasons": [ending],
                "gen_ai.usage.input_tokens": reply.prompt_tokens,
                "gen_ai.usage.output_tokens": reply.completion_tokens,
                "runwright.cost_usd": reply.cost_usd,
            }
            span.set(answered)
            return reply

    async def _make(self, model: ModelInfo, call: ModelCall) -> ModelReply:
        wanted = self._wanted_effort(model, call)
        planned = self._plan(model, call, wanted)
        hold = await self._reserve(planned)
        completion = Completion(self._provider.secret)
        cost: Cost | None = Cost(0)
        try:
            effort = await self._effort_to_send(model, call, wanted, hold.max_tokens)
            cost = None
            await self._send(model, call, hold, effort, completion)
            cost = _cost(completion, model, planned.price)
        except Fault as fault:
            cost = None if fault.maybe_billed else Cost(0)
            raise
        finally:
            self._has_byok |= bool(completion.usage and completion.usage.is_byok)
            has_record = self._note_record(hold, model, completion)
            await self._ledger.settle(hold, cost)
            if cost is None and has_record:
                self._settlement.start(call.account.user)
        try:
            reply = completion.reply(model.id, hold.max_tokens)
        except LimitUsedUp as fault:
            call.limits_used_up += 1
            self._found_to_reason.add(model.id)
            can_differ = self._has_less_effort_or_more_room(model, call, wanted, hold.max_tokens)
            fault.transient = can_differ and call.limits_used_up < MAX_LIMITS_USED_UP
            raise
        cost = cost or Cost(hold.nanos)
        reply.prompt_tokens, reply.completion_tokens = cost.prompt_tokens, cost.completion_tokens
        reply.cost_usd, reply.unpriced = to_usd(cost.nanos), model.price_is_assumed
        return reply

    def _asked_effort(self, call: ModelCall) -> Effort | None:
        return call.prompt.reasoning_effort or self._settings.reasoning_effort

    def _wanted_effort(self, model: ModelInfo, call: ModelCall) -> Effort:
        """Returns the effort that the model would reason with if the budget were no limit."""
        asked = self._asked_effort(call)
        if model.reasoning:
            return model.reasoning.nearest(asked)
        if model.parameters is not None:
            return "none"
        return asked or ("high" if model.id in self._found_to_reason else "none")

    async def _effort_to_send(
        self, model: ModelInfo, call: ModelCall, wanted: Effort, max_tokens: int
    ) -> Effort | None:
        """Returns the effort for the request, lowered to fit `max_tokens`. None sends none."""
        asked = self._asked_effort(call)
        if not (model.reasoning and model.price_is_listed):
            # The model's efforts are unknown, so only the user's choice is passed on.
            return asked if model.reasoning or model.parameters is None else None
        effort = model.reasoning.fitting("none" if call.limits_used_up else wanted, max_tokens)
        if model.reasoning.may_be_off and not (asked or call.limits_used_up) and effort != wanted:
            return "none" if "none" in model.reasoning.efforts else None
        if effort != wanted:
            await call.notify(
                "reasoning_lowered",
                f"{model.id} reasons with effort {effort}, not {wanted}, to fit its limit of "
                f"{max_tokens:,} tokens",
            )
        return effort if asked or effort != model.reasoning.default else None

    def _has_less_effort_or_more_room(
        self, model: ModelInfo, call: ModelCall, wanted: Effort, max_tokens: int
    ) -> bool:
        """Whether a second attempt could get past the reasoning that used up this one's limit."""
        if model.reasoning and model.price_is_listed:
            return model.reasoning.fitting(wanted, max_tokens) != model.reasoning.efforts[0]
        return not call.prompt.max_tokens and self._wanted_effort(model, call) != wanted

    def _plan(self, model: ModelInfo, call: ModelCall, effort: Effort) -> PlannedCall:
        """Works out the output limits and the price to reserve for."""
        assert model.highest_price is not None
        prompt = call.prompt
        answer = prompt.max_tokens or self._settings.max_output_tokens
        room = 0 if prompt.max_tokens else ROOM[effort]
        limits = [answer + room, model.max_output_tokens]
        if model.context_tokens:
            left = model.context_tokens - prompt.size // BYTES_PER_TOKEN
            limits.append(max(left, model.context_tokens // 8))
        limit = max(MIN_OUTPUT_TOKENS, min(filter(None, limits)))
        answer = max(MIN_OUTPUT_TOKENS, min(answer, limit))
        must_reason = model.reasoning and model.reasoning.mandatory
        return PlannedCall(
            call.account,
            call.label,
            model.id,
            model.highest_price.times(BYOK_FACTOR) if self._has_byok else model.highest_price,
            prompt.most_tokens,
            max_tokens=answer,
            min_tokens=min(answer, MIN_TOKENS_WITH_REASONING) if must_reason else MIN_OUTPUT_TOKENS,
            reasoning_tokens=limit - answer,
            unpriced=model.price_is_assumed,
        )

    async def _reserve(self, planned: PlannedCall) -> Hold:
        user = planned.account.user
        self._settlement.start_once(user)
        try:
            return await self._ledger.reserve(planned)
        except BudgetExceeded:
            # Settling unconfirmed calls may free enough of the budget.
            await self._settlement.run(user, longest_pause=1)
            return await self._ledger.reserve(planned)

    async def _send(
        self,
        model: ModelInfo,
        call: ModelCall,
        hold: Hold,
        effort: Effort | None,
        completion: Completion,
    ) -> None:
        body = request_body(model, call.prompt, hold.max_tokens, effort, self._refused[model.id])
        content = utf8_json(body)
        watching = asyncio.create_task(self._watch(model, call, hold, completion))
        try:
            await self._provider.chat(content, completion, call.idle_seconds)
        except Fault as fault:
            if not (member := refused_member(body, fault)):
                raise
            if member == "reasoning_effort":  # The model may take other efforts.
                member += f" {effort}"
                await call.notify("reasoning_refused", f"{model.id} refuses {member}: {fault}")
            self._refused[model.id].add(member)
            if member == "max_tokens":  # Only OpenAI's reasoning models refuse this name.
                self._found_to_reason.add(model.id)
            raise MemberRefused(fault.message, maybe_billed=False) from None
        finally:
            watching.cancel()

    async def _watch(
        self, model: ModelInfo, call: ModelCall, hold: Hold, completion: Completion
    ) -> None:
        """Stores a call's id and reports its text so far, without delaying the stream."""
        try:
            while True:
                await asyncio.sleep(PROGRESS_SECONDS)
                if not hold.record and self._note_record(hold, model, completion):
                    await self._ledger.save_record(hold)
                if call.on_text and (text := completion.text_so_far) != call.shown:
                    call.shown = text
                    await call.on_text(text)
        except RunwrightError as error:
            logger.warning("A call's progress can't be recorded: %s", error)

    def _note_record(self, hold: Hold, model: ModelInfo, completion: Completion) -> bool:
        """Notes in the hold where to look up its cost. Returns False if there is no record."""
        if model.price_is_listed and completion.id:
            hold.record = {"provider": self._provider.id, "generation_id": completion.id}
        return bool(hold.record)


def _cost(completion: Completion, model: ModelInfo, price: Price) -> Cost | None:
    """Returns what a finished call cost, or None if the reply doesn't tell."""
    usage = completion.usage
    if completion.error and model.price_is_listed and not (usage and usage.cost is not None):
        return Cost(0)  # OpenRouter bills no reply that ends in an error.
    return usage.to_cost(price) if usage else None
