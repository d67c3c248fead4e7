"""HTTP to an OpenAI-compatible server. Each call is one attempt: retries belong to the ledger."""

import contextlib
import ipaddress
import json
import re
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from runwright.errors import Unavailable
from runwright.models.chat import ContextExceeded, ModelFailed, ToolsRefused
from runwright.settings import Settings
from runwright.settings.models import OPENROUTER_URL
from runwright.store.schema import now

if TYPE_CHECKING:
    import httpx2

NO_KEY = "No model key. Set OPENROUTER_API_KEY, or OPENROUTER_BASE_URL for a local server."
TRANSIENT = {408, 429, 500, 502, 503, 504, 524, 529}
# A gateway gave up waiting, so the model may well have gone on, and been paid.
GATEWAY_TIMEOUTS = {408, 504, 524}
HINTS = {401: " Check OPENROUTER_API_KEY.", 402: " Add credit at the provider."}
WORDINGS = {
    ToolsRefused: "(?i)support tool|tools param requires|tool choice requires",
    ContextExceeded: "(?i)context (length|size|window)|prompt is too long",
}
CONNECT_SECONDS = 10
MAX_ERROR_LENGTH = 500
# A shorter key is a placeholder for a local server, and may well be an ordinary word.
MIN_SECRET_LENGTH = 8


@dataclass
class Fault(Exception):
    """An attempt that gave no answer."""

    message: str
    transient: bool
    maybe_billed: bool = True
    retry_after: float | None = None
    status: int | None = None
    kind: type[ModelFailed] = ModelFailed

    def __str__(self) -> str:
        return self.message


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def http_client(base_url: str, headers: dict[str, str] | None = None) -> "httpx2.AsyncClient":
    """A client with no time limit for the reply: callers set their own."""
    import httpx2

    return httpx2.AsyncClient(
        base_url=base_url,
        headers=headers,
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
        limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
        trust_env=not is_loopback(base_url),
    )


class Provider:
    def __init__(self, settings: Settings) -> None:
        self.url = settings.openrouter_base_url
        key = settings.openrouter_api_key
        self._key = key.get_secret_value() if key else ""
        self._reply_limit = settings.model_reply_limit
        self._addresses: dict[str, httpx2.URL] = {}

    @property
    def configured(self) -> bool:
        return bool(self._key) or self.url != OPENROUTER_URL

    def require(self) -> None:
        if not self.configured:
            raise Unavailable(NO_KEY)

    async def request(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        """The JSON object of a successful reply, with the key blanked out. Else a `Fault`."""
        import httpx2

        self.require()
        try:
            async with self._http.stream(method, self._address(path), **options) as response:
                text = await self._read(response)
        except httpx2.HTTPError as error:
            sent = not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            what = "lost the connection to" if sent else "can't reach"
            cause = self._without_key(str(error)) or type(error).__name__
            raise Fault(f"{what} {self.url} ({cause})", True, maybe_billed=sent) from None
        body = None
        with contextlib.suppress(ValueError, RecursionError):
            body = json.loads(text)
            if self._key and ("\\/" in text or "\\u" in text):  # Escapes can hide the key.
                body = json.loads(self._without_key(json.dumps(body)))
        if not response.is_success:
            error_body = body.get("error", text) if isinstance(body, dict) else text
            retry_after = _seconds_until(response.headers.get("retry-after"))
            fault = fault_from(error_body, response.status_code, retry_after)
            fault.maybe_billed = response.status_code in GATEWAY_TIMEOUTS
            raise fault
        if not isinstance(body, dict):
            raise Fault("the reply was no JSON object", transient=True)
        return body

    async def aclose(self) -> None:
        if "_http" in vars(self):
            await self._http.aclose()

    @cached_property
    def _http(self) -> "httpx2.AsyncClient":
        return http_client(self.url, {"Authorization": f"Bearer {self._key}"} if self._key else {})

    def _address(self, path: str) -> "httpx2.URL":
        """Parsed once, not on each call."""
        import httpx2

        if path not in self._addresses:
            self._addresses[path] = httpx2.URL(self.url + path)
        return self._addresses[path]

    async def _read(self, response: "httpx2.Response") -> str:
        content = bytearray()
        async for chunk in response.aiter_bytes():
            content += chunk
            if len(content) > self._reply_limit:
                raise Fault(f"the reply was over {self._reply_limit:,} bytes", transient=False)
        return self._without_key(content.decode("utf-8-sig", errors="replace"))

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= MIN_SECRET_LENGTH else text


def fault_from(error: object, status: int | None = None, retry_after: float | None = None) -> Fault:
    """Reads an `error` member. Inside an HTTP 200 there is no `status`, and its code decides."""
    details = error if isinstance(error, dict) else {"message": error}
    code = str(details.get("code"))
    status = status or (int(code) if re.fullmatch("[0-9]{3}", code) else 502)
    message = " ".join(str(details.get("message") or "no reason given").split())
    transient = status in TRANSIENT or (status == 402 and retry_after is not None)
    text = f"error {status}: {message[:MAX_ERROR_LENGTH].rstrip('.')}.{HINTS.get(status, '')}"
    kind = next((kind for kind, words in WORDINGS.items() if re.search(words, message)), None)
    return Fault(
        well_formed(text.rstrip(".")),
        transient and not kind,
        retry_after=retry_after,
        status=status,
        kind=kind or ModelFailed,
    )


def well_formed(text: str) -> str:
    """JSON can carry half a surrogate pair, which UTF-8 can't."""
    return text.encode(errors="replace").decode()


def _seconds_until(retry_after: str | None) -> float | None:
    if retry_after is None:
        return None
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError, TypeError):
        return max(0.0, (parsedate_to_datetime(retry_after) - now()).total_seconds())
    return None
