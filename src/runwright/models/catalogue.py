"""The provider's models, with prices and ratings, cached in the home."""

import asyncio
import contextlib
import difflib
import hashlib
import logging
import time
from typing import Any
from urllib.parse import parse_qsl

from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from runwright.errors import InvalidInput, Unavailable
from runwright.models.prices import Price, listed_prices
from runwright.models.provider import Fault, Provider, is_loopback
from runwright.models.retries import retrying
from runwright.settings import Settings
from runwright.store.files import write_atomically
from runwright.store.schema import now

logger = logging.getLogger(__name__)

FETCH_SECONDS = 30
MIN_SECONDS_BETWEEN_FETCHES = 5
NO_SUCH_ROUTE = (404, 405, 501)


class ModelInfo(BaseModel):
    id: str
    price: Price | None = None
    """None if unknown. Such a model is never called."""
    highest_price: Price | None = None
    """What it may cost with a long prompt or at a dear hour. The ledger reserves at this."""
    price_is_listed: bool = False
    context_tokens: int | None = None
    max_output_tokens: int | None = None
    supports_tools: bool = True
    parameters: list[str] | None = None
    """The members of a request that it takes. None if the list doesn't say."""
    ratings: dict[str, float] = {}
    """Benchmark indices: `intelligence`, `coding` and `agentic`, where the model has them."""

    @property
    def maker(self) -> str:
        return self.id.partition("/")[0]


class _Entry(BaseModel):
    """An item of `GET /models`, from OpenRouter, vLLM or llama.cpp."""

    id: str
    context: int | None = Field(
        None,
        validation_alias=AliasChoices(
            "context_length", "max_model_len", AliasPath("meta", "n_ctx")
        ),
    )
    max_output: int | None = Field(
        None, validation_alias=AliasPath("top_provider", "max_completion_tokens")
    )
    outputs: list[str] | None = Field(
        None, validation_alias=AliasPath("architecture", "output_modalities")
    )
    indices: dict[str, Any] | None = Field(
        None, validation_alias=AliasPath("benchmarks", "artificial_analysis")
    )
    pricing: dict[str, Any] | None = None
    supported_parameters: list[str] | None = None
    expiration_date: str | None = None

    @property
    def usable(self) -> bool:
        expired = self.expiration_date and self.expiration_date[:10] < now().date().isoformat()
        return not expired and "text" in (self.outputs or ["text"])


class _Listing(BaseModel):
    fetched_at: float
    entries: list[Any]


class Catalogue:
    def __init__(self, settings: Settings, provider: Provider) -> None:
        self._settings = settings
        self._provider = provider
        name = hashlib.sha256(provider.url.encode()).hexdigest()[:16]
        self._file = settings.home / "catalogue" / f"{name}.json"
        self._models: dict[str, ModelInfo] = {}
        self._checked_at = 0.0
        self._has_no_list = False
        self._loading = asyncio.Lock()

    async def all(self, *, refresh: bool = False) -> list[ModelInfo]:
        await self._load(0 if refresh else self._settings.catalogue_max_age)
        if self._has_no_list:
            if not self._settings.model_prices:
                raise Unavailable(
                    f"{self._provider.url} has no list of models. Check OPENROUTER_BASE_URL; if it "
                    "is right, name the models, or list them in RUNWRIGHT_MODEL_PRICES."
                )
            return [self._describe(_Entry(id=model)) for model in self._settings.model_prices]
        return list(self._models.values())

    async def get(self, model: str) -> ModelInfo:
        """A model that can be called. An unknown name or price is an `InvalidInput`."""
        await self._load(self._settings.catalogue_max_age)
        if self._find(model) is None:
            await self._load(MIN_SECONDS_BETWEEN_FETCHES)
        info = self._find(model)
        if info is None:
            close = difflib.get_close_matches(model[:200], self._models, n=3)
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            raise InvalidInput(
                f"Unknown model {model[:200]!r}.{hint} `runwright models` lists them."
            )
        if info.price is None:
            raise InvalidInput(
                f"The price of {info.id} is unknown, so no budget could be kept. State it in USD "
                f'per million tokens: RUNWRIGHT_MODEL_PRICES=\'{{"{info.id}": '
                '{"prompt": 1, "completion": 3}}\'.'
            )
        return info

    def _find(self, model: str) -> ModelInfo | None:
        if self._has_no_list:
            return self._describe(_Entry(id=model))
        # Smart Spawn puts a prefix on ids that OpenRouter itself doesn't take.
        return self._models.get(model) or self._models.get(model.removeprefix("openrouter/"))

    async def _load(self, max_age: float) -> None:
        self._provider.require()
        async with self._loading:
            if not self._models:
                with contextlib.suppress(OSError, ValidationError):
                    self._use(_Listing.model_validate_json(self._file.read_bytes()))
            known = self._models or self._has_no_list
            if known and 0 <= time.time() - self._checked_at < max_age:
                return
            try:
                async with asyncio.timeout(FETCH_SECONDS):
                    listing: _Listing = await retrying(self._settings, "the list of models")(
                        self._fetch
                    )
            except (Fault, TimeoutError) as fault:
                cause = str(fault) or "no answer in time"
                if self._models:
                    logger.warning("Keeping the earlier list of models: %s", cause)
                elif isinstance(fault, Fault) and fault.status in NO_SUCH_ROUTE:
                    self._has_no_list = True
                else:
                    raise Unavailable(
                        f"Can't list the provider's models: {cause}. Check OPENROUTER_BASE_URL."
                    ) from None
                self._checked_at = time.time()
                return
            self._use(listing)
            with contextlib.suppress(OSError, ValueError):
                write_atomically(self._file, listing.model_dump_json().encode())

    async def _fetch(self) -> _Listing:
        entries: list[Any] = []
        query, previous = None, None
        while True:
            page = await self._provider.request("GET", "/models", params=query)
            data, links = page.get("data"), page.get("links")
            if not isinstance(data, list):
                raise Fault("the reply had no list of models", transient=False)
            entries += data
            link = isinstance(links, dict) and links.get("next")
            if not (link and data) or data == previous:
                return _Listing(fetched_at=time.time(), entries=entries)
            # Only the link's query is taken: the key goes to one address only.
            query = dict(parse_qsl(str(link).partition("?")[2])) or {"offset": str(len(entries))}
            previous = data

    def _use(self, listing: _Listing) -> None:
        self._models = {}
        self._checked_at = listing.fetched_at
        self._has_no_list = False
        for item in listing.entries:
            with contextlib.suppress(ValidationError):
                if (entry := _Entry.model_validate(item)).usable:
                    self._models[entry.id] = self._describe(entry)

    def _describe(self, entry: _Entry) -> ModelInfo:
        listed = listed_prices(entry.pricing or {})
        price, highest = listed or (self._unlisted_price(entry),) * 2
        parameters = entry.supported_parameters
        return ModelInfo(
            id=entry.id,
            price=price,
            highest_price=highest,
            price_is_listed=listed is not None,
            context_tokens=entry.context or None,
            max_output_tokens=entry.max_output or None,
            supports_tools=parameters is None or "tools" in parameters,
            parameters=parameters,
            ratings={
                name.removesuffix("_index"): value
                for name, value in (entry.indices or {}).items()
                if isinstance(value, int | float)
            },
        )

    def _unlisted_price(self, entry: _Entry) -> Price | None:
        if stated := self._settings.model_prices.get(entry.id):
            return Price(prompt=stated.prompt, completion=stated.completion)
        # A price that is there but unreadable, such as -1, marks a proxy for a paid service.
        return Price() if is_loopback(self._provider.url) and not entry.pricing else None
