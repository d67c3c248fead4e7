"""Picks models from the catalogue, by price band, benchmark index, context and tool support."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from runwright.errors import Unavailable
from runwright.models.catalogue import ModelInfo
from runwright.models.chat import BYTES_PER_TOKEN, utf8_size
from runwright.models.prices import format_usd

Band = Literal["low", "medium", "high", "any"]

BANDS: dict[Band, tuple[float, float]] = {
    "low": (0, 1),
    "medium": (0, 5),
    "high": (2, 20),
    "any": (0, math.inf),
}
"""Each band's lowest and highest price, in USD per million prompt tokens."""

# Smart Spawn's categories. The first with a word in the task or its hints wins.
CATEGORY_WORDS = {
    "coding": "code|coding|function|bug|debug|refactor|compile|regex|sql|api|script|python"
    "|typescript|javascript|rust|golang|java|react|nextjs|def",
    "reasoning": "prove|proof|solve|calculate|math|logic|puzzle|deduce",
    "research": "research|survey|sources|literature|compare|investigate",
    "creative": "story|poem|slogan|lyrics|fiction|brainstorm",
}
WORDS_SEARCHED = 4000
CHEAP_FRACTION = 0.25
# OpenRouter's free and trial models allow few calls a day, and their hosts may train on prompts.
ONLY_BY_NAME = re.compile(r":free$|^openrouter/free$|^stealth/")
# Most lists don't say what a model is for.
NOT_FOR_CHAT = re.compile(r"embed|minilm|\bbge\b|rerank|whisper|\btts\b|dall-e|moderation", re.I)


class Pick(BaseModel):
    model: str
    reason: str


@dataclass(frozen=True)
class Needs:
    """What a task needs of a model."""

    task: str
    band: Band = "medium"
    context: str | None = None
    """Comma-separated hints, such as `typescript,nextjs`."""
    tools: bool = False
    cheaper_than: ModelInfo | None = None
    """Asks for a much cheaper model than this one, whatever the band's floor."""
    exclude: Collection[str] = ()
    other_bytes: int = 0
    """The size of the rest of the prompt, besides the task."""

    @property
    def category(self) -> str:
        text = f"{self.context or ''} {self.task[:WORDS_SEARCHED]}".lower()
        found = (
            name for name, words in CATEGORY_WORDS.items() if re.search(rf"\b({words})\b", text)
        )
        return next(found, "general")


def in_band(model: ModelInfo, band: Band) -> bool:
    floor, ceiling = BANDS[band]
    return model.price is not None and floor <= model.price.prompt <= ceiling


def rank(models: Iterable[ModelInfo], index: str = "intelligence") -> list[ModelInfo]:
    """Sorts models by rating, best first, and equals by price."""
    return sorted(models, key=lambda model: (-_rating(model, index), _price(model), model.id))


def pick_locally(catalogue: list[ModelInfo], needs: Needs, count: int) -> list[Pick]:
    """Picks up to `count` models, best first, from different makers where possible."""
    index = "agentic" if needs.tools else "coding" if needs.category == "coding" else "intelligence"
    ranked = rank(_candidates(catalogue, needs), index)
    if needs.cheaper_than:
        limit = _price(needs.cheaper_than) * CHEAP_FRACTION
        cheap = [model for model in ranked if _price(model) <= limit]
        ranked = cheap or sorted(ranked, key=_price)
    best_of_maker = {model.maker: model for model in reversed(ranked)}
    ranked.sort(key=lambda model: best_of_maker[model.maker] is not model)
    return [Pick(model=model.id, reason=_reason(model, needs, index)) for model in ranked[:count]]


def _candidates(catalogue: list[ModelInfo], needs: Needs) -> list[ModelInfo]:
    priced = [model for model in catalogue if _can_pick(model) and model.id not in needs.exclude]
    if not priced:
        raise Unavailable(
            "The provider lists no chat model with a known price. State prices in "
            "RUNWRIGHT_MODEL_PRICES, or name a model; `runwright models` shows what there is."
        )
    tokens = (utf8_size(needs.task) + needs.other_bytes) // BYTES_PER_TOKEN
    able = [
        model
        for model in priced
        if (model.supports_tools or not needs.tools) and (model.context_tokens or math.inf) > tokens
    ]
    if not able:
        wanted = f"room for about {tokens:,} tokens{' and tool calling' if needs.tools else ''}"
        raise Unavailable(f"No model has {wanted}. Shorten the task, or name a model.")
    # Bands mean nothing on a server where everything is free.
    if needs.cheaper_than or not any(map(_price, priced)):
        return able
    if within := [model for model in able if in_band(model, needs.band)]:
        return within
    raise Unavailable(
        f"No suitable model is in the price band {needs.band!r}. Use the budget 'any', or name one."
    )


def _can_pick(model: ModelInfo) -> bool:
    chats = model.outputs == ["text"] and (model.parameters or not NOT_FOR_CHAT.search(model.id))
    return bool(model.price and chats and not ONLY_BY_NAME.search(model.id))


def _rating(model: ModelInfo, index: str) -> float:
    return model.ratings.get(index, model.ratings.get("intelligence", -1))


def _price(model: ModelInfo) -> float:
    return model.price.prompt + model.price.completion if model.price else math.inf


def _reason(model: ModelInfo, needs: Needs, index: str) -> str:
    shown = index if index in model.ratings else "intelligence"
    rating = f"{shown} index {model.ratings[shown]:g}" if shown in model.ratings else "unrated"
    price = format_usd(model.price.prompt if model.price else 0)
    among = f"cheap beside {needs.cheaper_than.id}" if needs.cheaper_than else f"band {needs.band}"
    return f"{rating}, {price} per million prompt tokens, {among}"
