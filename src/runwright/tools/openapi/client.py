"""Sends an entry's requests, each write at most once, and turns the replies into results."""

import asyncio
import base64
import contextlib
import email.message
import json
import logging
import re
from dataclasses import dataclass
from functools import cached_property

import httpx2

from runwright import __version__
from runwright.errors import InvalidInput, Unavailable
from runwright.gate.results import GATEWAY_DOUBTS, OutcomeUnknown, Reply
from runwright.json_values import JsonObject
from runwright.settings.tools import ToolSettings
from runwright.tools.openapi.address import ApiAddress
from runwright.tools.openapi.arguments import JSON_TYPE, TEXT_TYPE
from runwright.tools.openapi.document import MOST_SPEC_BYTES, SpecError
from runwright.tools.openapi.requests import ApiOperation
from runwright.work import WorkContext

MOST_REDIRECTS = 10
MOST_CONNECTIONS = 32
IDLE_SECONDS = 1
"""A host may be closing a connection that has been idle for longer, and a write is sent once."""
SHOWN_CHARACTERS = 2000
OWN_HEADERS = {"user-agent": f"runwright/{__version__}", "accept-encoding": "gzip"}
HIDDEN_HEADER = re.compile(
    r"set-cookie2?|connection|keep-alive|transfer-encoding|content-encoding|alt-svc|vary|server"
    r"|access-control-.*|cross-origin-.*|.*-policy|strict-transport-security|report-to|nel"
    r"|x-frame-options|x-xss-protection|x-content-type-options"
)
"""The headers that hold a session, or that only a browser or the connection needs."""
NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
HUNG_UP = (httpx2.ReadError, httpx2.RemoteProtocolError)

logging.getLogger("httpx2").setLevel(logging.CRITICAL)  # It logs URLs, which may hold a key.


class NeedsKeys(SpecError):
    """The spec is served only to those who have signed in."""


@dataclass
class _Transfer:
    """One request, and as much of its reply as has come."""

    request: httpx2.Request
    has_gone_out: bool = False
    response: httpx2.Response | None = None
    body: bytes | None = None
    problem: str = ""
    """Why there is no body, as a clause."""


class ApiClient:
    def __init__(self, address: ApiAddress, settings: ToolSettings) -> None:
        self._address = address
        self._settings = settings
        # Calls wait here and not in the pool, so that one that times out is known to be unsent.
        self._slots = asyncio.Semaphore(MOST_CONNECTIONS)

    async def call(self, operation: ApiOperation, arguments: JsonObject) -> Reply:
        name, settings = self._address.name, self._settings
        transfer = _Transfer(self._request(operation, arguments))
        try:
            async with WorkContext().timeout(settings.tool_timeout), self._slots:
                await self._run(transfer, operation.read_only, settings.tool_result_limit)
        except TimeoutError:
            transfer.problem = f"it took over {settings.tool_timeout:g} s (--tool-timeout)"
        if transfer.response is not None:
            return self._reply(operation, transfer.response, transfer)
        problem = self._address.redacted(transfer.problem)
        if transfer.has_gone_out:
            raise OutcomeUnknown(f"{name!r} gave no answer: {problem}.")
        raise Unavailable(f"{name!r} is unavailable: {problem}.")

    async def fetch_spec(self, *, with_keys: bool) -> bytes:
        """Downloads the spec. It follows redirects only on the spec's own host."""
        address, seconds = self._address, self._settings.tool_connect_timeout
        url = _url(address.spec)
        headers = httpx2.Headers(OWN_HEADERS | (address.headers if with_keys else {}))
        headers["accept"] = "application/json, application/yaml, */*"
        if with_keys and address.query:
            url = url.copy_merge_params(address.query)
        if url.userinfo:
            login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            url, headers["authorization"] = url.copy_with(userinfo=b""), f"Basic {login}"
        transfer = _Transfer(httpx2.Request("GET", url, headers=headers))
        try:
            async with asyncio.timeout(seconds):
                await self._run(transfer, True, MOST_SPEC_BYTES)
        except TimeoutError:
            transfer.problem = f"it took over {seconds:g} s (--tool-connect-timeout)"
        if (response := transfer.response) is None or transfer.body is None:
            raise SpecError(transfer.problem)
        if response.is_success:
            return address.secrets.redacted(transfer.body)
        answer = f"it answered HTTP {response.status_code} {response.reason_phrase}"
        if response.status_code in (401, 403):
            raise NeedsKeys(f'{answer}. Check the entry\'s "headers"')
        location = response.headers.get("location", "").partition("?")[0][:300]
        raise SpecError(
            f"{answer}. Check its URL" + (f": it is now {location}" if location else "")
        )

    async def aclose(self) -> None:
        if "_http" in vars(self):
            await self._http.aclose()

    @cached_property
    def _http(self) -> httpx2.AsyncClient:
        timeout = httpx2.Timeout(None, connect=self._settings.tool_connect_timeout)
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS)
        try:
            return httpx2.AsyncClient(timeout=timeout, limits=limits)
        except (ImportError, OSError, ValueError):  # A proxy's URL may hold a password.
            raise Unavailable(
                "The server's HTTP_PROXY, HTTPS_PROXY and ALL_PROXY must be http:// or https:// "
                "URLs, and its SSL_CERT_FILE must be readable."
            ) from None

    def _request(self, operation: ApiOperation, arguments: JsonObject) -> httpx2.Request:
        """Builds a request without the client, which would add earlier replies' cookies."""
        address, message = self._address, operation.message(arguments)
        headers = OWN_HEADERS | message.headers | address.headers
        if message.cookies:
            headers["cookie"] = "; ".join([*address.cookies, *message.cookies])
        if message.parts:
            headers.pop("content-type", None)  # It must name the boundary.
        query = "&".join(filter(None, [*message.query, address.query]))
        return httpx2.Request(
            operation.method,
            _url(f"{message.url}?{query}" if query else message.url),
            headers={name.encode(): value.encode() for name, value in headers.items()},
            content=message.content,
            files=message.parts or None,
        )

    async def _run(self, transfer: _Transfer, is_read: bool, limit: int) -> None:
        """Sends a request, follows its redirects, and notes in `transfer` what came of it."""
        try:
            for _ in range(MOST_REDIRECTS):
                transfer.has_gone_out, transfer.response = True, None
                transfer.response = response = await self._send(transfer.request, is_read)
                async with contextlib.aclosing(response):
                    if not (following := _following(transfer.request, response, is_read)):
                        transfer.body = await _read(response, limit)
                        transfer.problem = f"it is over the limit of {limit:,} bytes"
                        return
                transfer.request = following
            transfer.problem = f"it redirected {MOST_REDIRECTS} times"
        except httpx2.LocalProtocolError:  # Its message would show the header, and so a key.
            transfer.has_gone_out, transfer.problem = False, "one of the headers is not valid HTTP"
        except NOT_SENT as error:
            host = transfer.request.url.netloc.decode()
            cause = str(error) or "it took too long"
            transfer.has_gone_out = False
            transfer.problem = f"can't connect to {host} ({cause}). Start it, or fix its URL"
        except httpx2.DecodingError:
            transfer.problem = "its compressed data is damaged"
        except httpx2.HTTPError:
            transfer.problem = "the connection ended early, or the reply is not valid HTTP"

    async def _send(self, request: httpx2.Request, is_read: bool) -> httpx2.Response:
        """Sends a request. Only a read is sent again if the host hangs up, as on an idle line."""
        if is_read:
            with contextlib.suppress(*HUNG_UP):
                return await self._http.send(request, stream=True)
        return await self._http.send(request, stream=True)

    def _reply(
        self, operation: ApiOperation, response: httpx2.Response, transfer: _Transfer
    ) -> Reply:
        address, status = self._address, response.status_code
        shown = httpx2.Headers(address.secrets.headers(response.headers.raw))
        headers = {name: text for name, text in shown.items() if not HIDDEN_HEADER.fullmatch(name)}
        answer = address.redacted(f"HTTP {status} {response.reason_phrase}".strip())
        is_done = (
            response.is_success or status == 304 or (status == 303 and not operation.read_only)
        )
        body = address.secrets.redacted(transfer.body or b"")
        data = _data(body, headers, operation, is_done=is_done)
        if is_done and transfer.body is None:
            lost = f"{address.name!r} answered {answer}, but its reply is lost: {transfer.problem}."
            if operation.read_only:
                return Reply(error=lost, status=status, headers=headers)
            # The write stays `ok`, so that a job doesn't send it again.
            return Reply(status=status, headers=headers, logs=[lost])
        if is_done:
            return Reply(data, status=status, headers=headers)
        error = f"{answer} from {operation.method} {address.redacted(transfer.request.url.path)}"
        error += f": {said}" if (said := _said(body, headers)) else "."
        if response.has_redirect_location:
            error += (
                f" Its redirect to {headers['location'].partition('?')[0][:300]} was not followed."
                " The result's `headers` have the whole `location`."
            )
        # A service answers 302 both when it has taken a write and when it wants a sign-in.
        if not operation.read_only and status in (302, *GATEWAY_DOUBTS):
            raise OutcomeUnknown(error)
        return Reply(data, error, status=status, headers=headers)


def _url(text: str) -> httpx2.URL:
    try:
        return httpx2.URL(text)
    except (httpx2.InvalidURL, ValueError):
        raise InvalidInput("The request's URL is not valid. Check the entry's URLs.") from None


def _following(
    request: httpx2.Request, response: httpx2.Response, is_read: bool
) -> httpx2.Request | None:
    """Returns the request that a redirect asks for, if it is the same one to the same origin.

    A write that became a GET would seem to succeed with nothing done.
    """
    following = response.next_request
    if following is None:
        return None
    old, new = request.url, following.url
    if (new.scheme, new.netloc) != (old.scheme, old.netloc):
        return None
    keeps_method = response.status_code in (307, 308)
    if not (keeps_method or (is_read and request.method in ("GET", "HEAD"))):
        return None
    return httpx2.Request(
        request.method, following.url, headers=request.headers, stream=request.stream
    )


async def _read(response: httpx2.Response, limit: int) -> bytes | None:
    """Returns a reply's decompressed body, or None if it is over the limit."""
    pieces, size = [], 0
    async for piece in response.aiter_bytes():
        if (size := size + len(piece)) > limit:
            return None
        pieces.append(piece)
    return b"".join(pieces)


def _data(
    body: bytes, headers: dict[str, str], operation: ApiOperation, *, is_done: bool
) -> object:
    """Returns a body as parsed JSON, as text or as a file, whatever the spec promised."""
    media_type, is_file = headers.get("content-type", ""), operation.gives_file and is_done
    if not (body or is_file):
        return None
    if not is_file and (text := _text(body, media_type)) is not None:
        is_promised = JSON_TYPE.fullmatch(operation.accept) and text.lstrip()[:1] in "{["
        if JSON_TYPE.fullmatch(media_type) or is_promised:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(text, strict=False, parse_constant=lambda _: None)
        return text
    file = {"base64": base64.b64encode(body).decode(), "content_type": media_type}
    filename = _parsed("content-disposition", headers.get("content-disposition", "")).get_filename()
    # Code will join it to a folder, so it must not lead out of that.
    filename = re.split(r"[/\\]", filename or "")[-1]
    return file | {"filename": filename} if filename.strip(".") else file


def _text(body: bytes, media_type: str) -> str | None:
    if media_type and not TEXT_TYPE.match(media_type.lower()):
        return None
    charset = _parsed("content-type", media_type).get_content_charset("utf-8")
    try:
        return body.decode(charset).removeprefix("\ufeff")
    except (LookupError, ValueError):
        return body.decode(errors="replace") if JSON_TYPE.fullmatch(media_type) else None


def _said(body: bytes, headers: dict[str, str]) -> str:
    """Returns the start of an error in the service's own words, without a page's markup."""
    text = body[: 20 * SHOWN_CHARACTERS].decode(errors="replace")
    if "html" in headers.get("content-type", ""):
        text = re.sub(r"(?is)<(script|style)\b.*?(</\1>|$)|<[^<>]*>", " ", text)
    return " ".join(text.split())[:SHOWN_CHARACTERS]


def _parsed(name: str, value: str) -> email.message.Message:
    message = email.message.Message()
    message[name] = value
    return message
