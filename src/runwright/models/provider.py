"""Talks HTTP to an OpenAI-compatible server. Each call is one attempt; `retrying` adds more."""

import asyncio
import contextlib
import hashlib
import ipaddress
import json
import math
from collections.abc import AsyncIterator
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception,
    stop_after_attempt,
    stop_before_delay,
    wait_exponential_jitter,
)

from runwright.errors import Unavailable
from runwright.http_retries import retry_after
from runwright.models.chat import Notify, ignore_event
from runwright.models.completion import REDACTED_KEY, Completion
from runwright.models.faults import Fault, Unreachable, fault_from
from runwright.settings.models import OPENROUTER_URL, ModelSettings
from runwright.tls import verifying_context
from runwright.unicode import decode

if TYPE_CHECKING:
    import httpx2

NO_KEY = "No model key. Set OPENROUTER_API_KEY, or OPENROUTER_BASE_URL for a local server."
CHECK_ADDRESS = "Check that the server is running, and that OPENROUTER_BASE_URL is right."
JSON_HEADERS = {"Content-Type": "application/json"}
# With these statuses a gateway gave up or lost the reply, so the model may still have been paid.
MAYBE_BILLED = {408, 504, 520, 524}
CONNECT_SECONDS = 10
# How long to wait for a stream's usage once its text has ended.
CLOSING_SECONDS = 5
# A shorter key is a placeholder for a local server, and may well be an ordinary word.
MIN_SECRET_LENGTH = 8


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def http_client(base_url: str) -> "httpx2.AsyncClient":
    """Returns a client with no time limit for replies, since callers set their own."""
    import httpx2

    trust_env = not is_loopback(base_url)
    return httpx2.AsyncClient(
        base_url=base_url,
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
        limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
        trust_env=trust_env,
        verify=verifying_context(trust_env=trust_env),
    )


class Provider:
    def __init__(self, settings: ModelSettings) -> None:
        self.url = settings.openrouter_base_url
        self.id = hashlib.sha256(self.url.encode()).hexdigest()[:16]
        self._settings = settings
        self._used_keys: set[str] = set()
        self._reply_limit = settings.model_reply_limit

    @property
    def secret(self) -> str:
        """The text to redact from the reply to a request that is made now."""
        return key if len(key := self._key()) >= MIN_SECRET_LENGTH else ""

    @property
    def configured(self) -> bool:
        return bool(self._key()) or self.url != OPENROUTER_URL

    def require(self) -> None:
        if not self.configured:
            raise Unavailable(NO_KEY)

    async def request(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        """Returns a successful reply's JSON, with a bare array as `data`. Raises `Fault`."""
        async with self._open(method, self.url + path, **options) as response:
            return await self._read(response)

    async def chat(self, body: bytes, completion: Completion, idle_seconds: float | None) -> None:
        """Sends a chat request, and fills `completion` as the reply arrives. Raises `Fault`.

        Cancelling closes the connection. Keep-alives don't reset `idle_seconds`, since a gateway
        also sends them for a model that hangs.
        """
        try:
            async with (
                asyncio.timeout(idle_seconds) as silence,
                self._open("POST", self._chat_url, content=body, headers=JSON_HEADERS) as response,
            ):
                completion.id = response.headers.get("x-generation-id")
                is_stream = "text/event-stream" in response.headers.get("content-type", "")
                if not (is_stream and response.is_success):
                    completion.add(await self._read(response), last=True)
                    return
                await self._follow(response, completion, silence, idle_seconds)
        except (Fault, TimeoutError) as error:
            if completion.finished:
                return
            if isinstance(error, Fault):
                raise
            fix = "To wait longer, raise RUNWRIGHT_MODEL_IDLE_TIMEOUT."
            raise Fault(f"it was silent for {idle_seconds:g} s", fix) from None
        if not completion.finished:
            raise Fault("the reply broke off", transient=True)

    async def aclose(self) -> None:
        if "_http" in vars(self):
            await self._http.aclose()

    def _key(self) -> str:
        """Returns the key as it is now, since `runwright secrets set` may have replaced it."""
        key = self._settings.with_secrets().openrouter_api_key
        return key.get_secret_value() if key else ""

    @cached_property
    def _http(self) -> "httpx2.AsyncClient":
        return http_client(self.url)

    @cached_property
    def _chat_url(self) -> "httpx2.URL":
        """The URL of chat requests, parsed once because parsing is slow."""
        import httpx2

        return httpx2.URL(f"{self.url}/chat/completions")

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, url: "httpx2.URL | str", **options: Any
    ) -> AsyncIterator["httpx2.Response"]:
        import httpx2

        if key := self._key():
            options["headers"] = {**options.get("headers", {}), "Authorization": f"Bearer {key}"}
            self._used_keys.update([key] if len(key) >= MIN_SECRET_LENGTH else [])
        else:
            self.require()
        try:
            async with self._http.stream(method, url, **options) as response:
                yield response
        except httpx2.HTTPError as error:
            cause = self._without_key(str(error)) or type(error).__name__
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                message = f"can't reach {self.url} ({cause})"
                raise Unreachable(message, CHECK_ADDRESS, True, maybe_billed=False) from None
            raise Fault(f"lost the connection to {self.url} ({cause})", transient=True) from None

    async def _follow(
        self,
        response: "httpx2.Response",
        completion: Completion,
        silence: asyncio.Timeout,
        idle_seconds: float | None,
    ) -> None:
        """Reads a stream's events into `completion`, and extends `silence` while output comes."""
        import httpx2

        clock = asyncio.get_running_loop().time
        received = 0
        async for event in httpx2.EventSource(response, self._reply_limit):
            self._check_size(received := received + len(event.data))
            size = completion.size
            if event.data.strip() == "[DONE]":
                completion.finished = True
            elif event.event == "error":
                said = self._parse(event.data) or self._without_key(event.data)
                completion.add({"error": said or "no reason given"})
            elif isinstance(chunk := self._parse(event.data), dict):
                completion.add(chunk)
            elif event.data.strip():
                raise Fault("a part of the reply was no JSON object", transient=True)
            if completion.finished:
                silence.reschedule(min(silence.when() or float("inf"), clock() + CLOSING_SECONDS))
            elif idle_seconds and completion.size > size:
                silence.reschedule(clock() + idle_seconds)

    async def _read(self, response: "httpx2.Response") -> dict[str, Any]:
        content = bytearray()
        async for chunk in response.aiter_bytes():
            content += chunk
            self._check_size(len(content))
        text = decode(bytes(content), errors="replace")
        body = self._parse(text)
        if not response.is_success:
            said = body or self._without_key(text) or response.reason_phrase
            fault = fault_from(said, response.status_code, retry_after(response.headers))
            fault.maybe_billed = response.status_code in MAYBE_BILLED
            if (advice := response.headers.get("x-should-retry")) in ("true", "false"):
                fault.transient = advice == "true" and not fault.cause
            raise fault
        if isinstance(body, list):
            return {"data": body}
        if not isinstance(body, dict):
            raise Fault("the reply was no JSON object", CHECK_ADDRESS, transient=True)
        return body

    def _check_size(self, size: int) -> None:
        if size > self._reply_limit:
            message = f"the reply was over {self._reply_limit:,} bytes"
            raise Fault(message, "Raise RUNWRIGHT_MODEL_REPLY_LIMIT.")

    def _parse(self, text: str) -> object:
        """Parses JSON with the key redacted. Returns None if the text isn't JSON."""
        with contextlib.suppress(ValueError, RecursionError):
            if self._used_keys and ("\\/" in text or "\\u" in text):  # Escapes can hide the key.
                text = json.dumps(json.loads(text))
            return json.loads(self._without_key(text))
        return None

    def _without_key(self, text: str) -> str:
        for key in self._used_keys:
            text = text.replace(key, REDACTED_KEY)
        return text


def retrying(
    settings: ModelSettings, subject: str, notify: Notify = ignore_event, within: float = math.inf
) -> AsyncRetrying:
    """Returns a retrier for transient faults, with back-off, jitter and `Retry-After`.

    It raises the fault rather than wait beyond `within` seconds, so that no timeout hides it.
    """
    delay, longest = settings.retry_delay, settings.max_retry_delay
    back_off = wait_exponential_jitter(multiplier=delay, max=longest, jitter=delay)

    def is_worth_retrying(error: BaseException) -> bool:
        return isinstance(error, Fault) and error.transient and (error.retry_after or 0) <= longest

    async def announce(state: RetryCallState) -> None:
        await notify("retry", f"{subject}: {_fault(state)}. Again in {state.upcoming_sleep:.1f} s")

    return AsyncRetrying(
        retry=retry_if_exception(is_worth_retrying),
        stop=stop_after_attempt(settings.model_attempts) | stop_before_delay(within),
        wait=lambda state: max(back_off(state), _fault(state).retry_after or 0),
        before_sleep=announce,
        reraise=True,
    )


def _fault(state: RetryCallState) -> Fault:
    fault = state.outcome.exception() if state.outcome else None
    assert isinstance(fault, Fault)
    return fault
