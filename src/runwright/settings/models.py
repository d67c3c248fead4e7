"""The model provider, picking and spending."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr

from runwright.settings.core import CoreSettings
from runwright.settings.group import MIB, AnyCase

OPENROUTER_URL = "https://openrouter.ai/api/v1"
MAX_USD = 1_000_000
MIN_OUTPUT_TOKENS = 16  # Some providers refuse less.

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _base_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an http:// or https:// address")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("must hold no user name, password or query")
    return url.strip().rstrip("/")


def _header_value(secret: SecretStr) -> SecretStr | None:
    key = secret.get_secret_value().strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("must be printable ASCII on one line")
    return SecretStr(key) if key else None


BaseUrl = Annotated[str, AfterValidator(_base_url)]


class StatedPrice(BaseModel):
    """USD per million tokens."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    prompt: float = Field(ge=0, le=MAX_USD)
    completion: float = Field(ge=0, le=MAX_USD)


class ModelSettings(CoreSettings):
    openrouter_api_key: Annotated[SecretStr, AfterValidator(_header_value)] | None = Field(
        None, validation_alias="OPENROUTER_API_KEY", description="The model provider's key."
    )
    openrouter_base_url: BaseUrl = Field(
        OPENROUTER_URL,
        validation_alias="OPENROUTER_BASE_URL",
        description="OpenRouter, or any OpenAI-compatible server.",
    )
    smart_spawn_api_url: BaseUrl | None = Field(
        None,
        validation_alias="SMART_SPAWN_API_URL",
        description="Smart Spawn's API, which then sees tasks. Unset: models are picked locally.",
    )
    smart_spawn_timeout: float = Field(10, gt=0, description="Seconds for a Smart Spawn call.")
    default_model: str | None = Field(
        None, description="The model for runs and tasks that name none. Unset: one is picked."
    )
    reasoning_effort: Annotated[Effort, AnyCase] | None = Field(
        None,
        description="How hard models think, unless a run says. Unset: each model's own default. "
        "It is lowered to fit the budget.",
    )
    model_prices: dict[str, StatedPrice] = Field(
        {},
        description="USD per million tokens for models with no listed price, as JSON: "
        '{"MODEL": {"prompt": 1, "completion": 3}}.',
    )
    catalogue_max_age: float = Field(
        3600, ge=0, description="Seconds for which the list of models and prices is reused."
    )
    max_usd_per_day: float = Field(
        100, ge=0, le=MAX_USD, description="What one user may spend in a UTC day."
    )
    max_output_tokens: int = Field(
        4096,
        ge=MIN_OUTPUT_TOKENS,
        description="Tokens in a reply, unless a run sets max_tokens. Room for reasoning is added.",
    )
    default_context_tokens: int = Field(
        8192, ge=512, description="The context assumed for a model that states none."
    )
    model_reply_limit: int = Field(32 * MIB, gt=0, description="Bytes in a provider's reply.")
    model_idle_timeout: float | None = Field(
        None,
        gt=0,
        description="Seconds of silence after which the next model is asked, if there is one. "
        "Unset: a third of NODE_TIMEOUT_SECONDS.",
    )
    model_attempts: int = Field(3, ge=1, description="Tries on one model after transient faults.")
    retry_delay: float = Field(
        0.5, ge=0, description="Seconds before the first retry. It doubles, with jitter."
    )
    max_retry_delay: float = Field(
        60, ge=0, description="The longest wait for a retry. Past it, the next model is tried."
    )
