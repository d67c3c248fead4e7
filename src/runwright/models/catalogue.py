"""The provider's models, with prices and ratings, cached in the home."""

import asyncio
import contextlib
import difflib
import logging
import time
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from runwright.clock import now
from runwright.errors import InvalidInput, Unavailable
from runwright.json_values import JsonObject
from runwright.models import ollama
from runwright.models.faults import Fault, Unreachable, fault_from
from runwright.models.prices import Price, listed_prices
from runwright.models.provider import CHECK_ADDRESS, Provider, is_loopback, retrying
from runwright.models.reasoning import Reasoning
from runwright.settings.models import ModelSettings
from runwright.store.files import write_atomically

logger = logging.getLogger(__name__)

FETCH_SECONDS = 30
MIN_SECONDS_BETWEEN_FETCHES = 5
SECONDS_AFTER_A_FAULT = 60
# OpenRouter takes these after any model's id, and lists none of them.
ROUTING_VARIANTS = ("nitro", "floor", "exacto")
BATCH = ":batch"
NOT_FOR_CHAT = ("audio", "embedding", "embeddings", "image", "moderation", "rerank", "video")
# LiteLLM lists every model with this time of creation.
LITELLM_CREATED = 1677610602


class ModelInfo(BaseModel):
    id: str
    price: Price | None = None
    """None if the price is unknown. Such a model is never called."""
    highest_price: Price | None = None
    """The price with a long prompt or at peak hours, at which the ledger reserves."""
    price_is_listed: bool = False
    """Whether the provider lists the price. Only OpenRouter does, so its extensions then work."""
    price_is_assumed: bool = False
    """Whether the model is taken to be free, having no price and a server on this machine."""
    context_tokens: int | None = None
    max_output_tokens: int | None = None
    supports_tools: bool = True
    parameters: list[str] | None = None
    """The members of a request that the model takes. None if the list doesn't say."""
    reasoning: Reasoning | None = None
    """None if the model doesn't reason, or the list doesn't say."""
    outputs: list[str] = ["text"]
    on_ollama: bool = Field(False, exclude=True)
    ratings: dict[str, float] = {}
    """Benchmark indices: `intelligence`, `coding` and `agentic`, where the model has them."""

    @property
    def maker(self) -> str:
        return self.id.lstrip("~").partition("/")[0]


class _ListedModel(BaseModel):
    """An item of `GET /models`, under the names that each kind of server uses."""

    id: str = Field(validation_alias=AliasChoices("id", "name"))
    context: int | None = Field(
        None,
        validation_alias=AliasChoices(
            "context_length",
            "context_window",
            "max_context_length",
            "max_model_len",
            "max_input_tokens",
            AliasPath("meta", "n_ctx"),
        ),
    )
    max_output: int | None = Field(
        None,
        validation_alias=AliasChoices(
            AliasPath("top_provider", "max_completion_tokens"),
            "max_completion_tokens",
            "max_output_tokens",
        ),
    )
    outputs: list[str] | None = Field(
        None, validation_alias=AliasPath("architecture", "output_modalities")
    )
    indices: JsonObject | None = Field(
        None, validation_alias=AliasPath("benchmarks", "artificial_analysis")
    )
    pricing: JsonObject | None = None
    supported_parameters: list[str] | None = None
    reasoning: Any = None
    mode: str | None = None
    ollama: bool = False
    expiration_date: str | None = None
    type: Any = None
    created: Any = None

    @field_validator(
        "context", "max_output", "outputs", "indices", "supported_parameters", mode="wrap"
    )
    @classmethod
    def _unknown_if_odd(cls, value: Any, read: ValidatorFunctionWrapHandler) -> Any:
        """Reads a malformed field as unknown, so that the model stays in the list."""
        with contextlib.suppress(ValidationError):
            return read(value)
        return None

    @property
    def usable(self) -> bool:
        expired = self.expiration_date and self.expiration_date[:10] < now().date().isoformat()
        chats = self.mode in (None, "chat", "responses") and not self.id.endswith(BATCH)
        writes = self.type not in NOT_FOR_CHAT and "text" in (self.outputs or ["text"])
        return not expired and chats and writes


class _Listing(BaseModel):
    fetched_at: float
    entries: list[Any]


class Catalogue:
    def __init__(self, settings: ModelSettings, provider: Provider, home: Path) -> None:
        self._settings = settings
        self._provider = provider
        self._file = home / "catalogue" / f"{provider.id}.json"
        self._models: dict[str, ModelInfo] = {}
        self._checked_at = 0.0
        self._no_list: Fault | None = None
        """Why a server that can be reached gave no list."""
        self._is_proxy = False
        """Whether the server passes calls on, so that they may cost money even on loopback."""
        self._loading = asyncio.Lock()

    async def all(self, *, refresh: bool = False) -> list[ModelInfo]:
        await self._load(0 if refresh else self._settings.catalogue_max_age)
        stated = [model for model in self._settings.model_prices if model not in self._models]
        if self._no_list and not stated:
            raise Unavailable(
                f"Can't list the models of {self._provider.url}: {self._no_list}. Check "
                "OPENROUTER_BASE_URL and OPENROUTER_API_KEY. If they are right, name the models, "
                "set RUNWRIGHT_DEFAULT_MODEL, or list them in RUNWRIGHT_MODEL_PRICES."
            )
        unlisted = [self._describe(_ListedModel(id=model)) for model in stated if self._no_list]
        return [*self._models.values(), *unlisted]

    async def get(self, model: str) -> ModelInfo:
        """Returns a callable model. Raises `InvalidInput` for an unknown name or price."""
        await self._load(self._settings.catalogue_max_age)
        if self._models and not (self._listed(model) or model in self._settings.model_prices):
            await self._load(MIN_SECONDS_BETWEEN_FETCHES)
        info = self._listed(model) or self._unlisted(model)
        if info.price is None:
            why = f" (the list of models can't be read: {self._no_list})" if self._no_list else ""
            raise InvalidInput(
                f"The price of {info.id} is unknown{why}, so no budget could be kept. State it in "
                f'USD per million tokens: RUNWRIGHT_MODEL_PRICES=\'{{"{info.id}": '
                '{"prompt": 1, "completion": 3}}\'.'
            )
        return info

    async def context_tokens(self, model: str) -> int:
        """Returns the context size that a call will have, or the default if it is unknown."""
        info = await self.get(model)
        loaded = await ollama.loaded_context(self._provider, info.id) if info.on_ollama else None
        return loaded or info.context_tokens or self._settings.default_context_tokens

    def _listed(self, model: str) -> ModelInfo | None:
        # Smart Spawn puts a prefix on ids that OpenRouter itself doesn't take.
        for id in (model, model.removeprefix("openrouter/")):
            base, _, variant = id.rpartition(":")
            if info := self._models.get(id):
                return info
            if (info := self._models.get(f"{id}:latest")) and id not in self._settings.model_prices:
                return info
            if variant in ROUTING_VARIANTS and (info := self._models.get(base)):
                return info.model_copy(update={"id": id})
        return None

    def _unlisted(self, model: str) -> ModelInfo:
        """Describes a model that the list lacks, or raises if the list is complete.

        Only OpenRouter's list is complete. Other servers take aliases, or any name at all.
        """
        is_complete = any(info.price_is_listed for info in self._models.values())
        if model in self._settings.model_prices or not is_complete:
            return self._describe(_ListedModel(id=model))
        if (twin := model.removesuffix(BATCH)) in self._models:
            raise InvalidInput(f"{model} serves only OpenRouter's Batch API. Use {twin}.")
        close = difflib.get_close_matches(model[:200], self._models, n=3)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise InvalidInput(f"Unknown model {model[:200]!r}.{hint} `runwright models` lists them.")

    async def _load(self, max_age: float) -> None:
        """Loads the list from the cache, or from the provider if it is over `max_age` old."""
        self._provider.require()
        async with self._loading:
            if not self._models:
                with contextlib.suppress(OSError, ValidationError):
                    self._use(_Listing.model_validate_json(self._file.read_bytes()))
            if self._no_list and self._no_list.transient:
                max_age = min(max_age, SECONDS_AFTER_A_FAULT)
            if (self._models or self._no_list) and 0 <= time.time() - self._checked_at < max_age:
                return
            with_retries = retrying(self._settings, "the list of models")
            try:
                async with asyncio.timeout(FETCH_SECONDS):
                    listing: _Listing = await with_retries(self._fetch)
            except TimeoutError:
                self._do_without(Fault("no answer in time", transient=True))
            except Fault as fault:
                self._do_without(fault)
            else:
                self._use(listing)
                with contextlib.suppress(OSError, ValueError):
                    write_atomically(self._file, listing.model_dump_json().encode())

    def _do_without(self, fault: Fault) -> None:
        """Goes on after a failed fetch, with the earlier list or with none."""
        if self._models:
            logger.warning("Keeping the earlier list of models: %s", fault)
        elif isinstance(fault, Unreachable):
            raise Unavailable(f"Can't list the provider's models: {fault}. {CHECK_ADDRESS}")
        else:
            self._no_list = fault
        self._checked_at = time.time()

    async def _fetch(self) -> _Listing:
        entries: list[Any] = []
        query, previous = None, None
        while True:
            page = await self._provider.request("GET", "/models", params=query)
            data = page.get("data", page.get("models"))
            if not isinstance(data, list) or not (data or entries):
                raise fault_from(page) if page.get("error") else Fault("the reply had no models")
            entries += [{"id": each} if isinstance(each, str) else each for each in data]
            query = _next_query(page, len(entries))
            if not (query and data) or data == previous:
                entries = await ollama.with_details(self._provider, entries)
                return _Listing(fetched_at=time.time(), entries=entries)
            previous = data

    def _use(self, listing: _Listing) -> None:
        self._models = {}
        self._checked_at = listing.fetched_at
        self._no_list = None
        self._is_proxy = False
        for item in listing.entries:
            with contextlib.suppress(ValidationError):
                if (entry := _ListedModel.model_validate(item)).usable:
                    self._is_proxy |= entry.created == LITELLM_CREATED
                    self._models[entry.id] = self._describe(entry)

    def _describe(self, entry: _ListedModel) -> ModelInfo:
        listed = listed_prices(entry.pricing or {})
        stated = self._settings.model_prices.get(entry.id)
        # A price that is there but unreadable, such as -1, marks a proxy for a paid service.
        may_cost = stated or entry.pricing or self._is_proxy
        assumed = not may_cost and is_loopback(self._provider.url)
        unlisted = Price(**stated.model_dump()) if stated else Price() if assumed else None
        price, highest = listed or (unlisted, unlisted)
        parameters = entry.supported_parameters
        return ModelInfo(
            id=entry.id,
            price=price,
            highest_price=highest,
            price_is_listed=listed is not None,
            price_is_assumed=assumed,
            context_tokens=entry.context or None,
            max_output_tokens=entry.max_output or None,
            supports_tools=parameters is None or "tools" in parameters,
            parameters=parameters,
            reasoning=entry.reasoning if isinstance(entry.reasoning, dict) else None,
            outputs=entry.outputs or ["text"],
            on_ollama=entry.ollama,
            ratings={
                name.removesuffix("_index"): value
                for name, value in (entry.indices or {}).items()
                if isinstance(value, int | float)
            },
        )


def _next_query(page: JsonObject, offset: int) -> dict[str, str] | None:
    """Returns the query for the list's next page, in Anthropic's or OpenRouter's form."""
    if page.get("has_more") and page.get("last_id"):
        return {"after_id": str(page["last_id"])}
    if isinstance(links := page.get("links"), dict) and (link := links.get("next")):
        # Only the link's query is taken: the key goes to one address only.
        return dict(parse_qsl(str(link).partition("?")[2])) or {"offset": str(offset)}
    return None
