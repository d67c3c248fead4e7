"""Carries out a guest's `fetch`. The call comes over the guest's pipe, so it works in any jail."""

import asyncio
import base64
import binascii
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import h11
import httpx2
from pydantic import BaseModel, ByteSize, Field, ValidationError

from runwright import __version__
from runwright.errors import InvalidInput, LimitExceeded, describe_problems
from runwright.gate.results import Outcome
from runwright.json_values import JsonObject
from runwright.network.requester import Requester
from runwright.network.secrets import has_placeholder
from runwright.sandbox.broker import Broker
from runwright.settings.hosts import DEFAULT_PORTS, join_host
from runwright.transport.compression import compressions, decompressed, is_part
from runwright.transport.connection import MAX_HEAD_BYTES
from runwright.transport.messages import (
    FinishedReply,
    Origin,
    Request,
    RequestFailed,
    Response,
    end_to_end,
    has_body,
    header,
    read_whole,
    without,
)
from runwright.work import WorkContext, current_scopes, innermost

MOST_REDIRECTS = 20
REDIRECTS = (301, 302, 303, 307, 308)
DEFAULT_HEADERS = [(b"Accept", b"*/*"), (b"User-Agent", f"runwright/{__version__}".encode())]
CREDENTIALS = (b"authorization", b"cookie")
BODY_HEADERS = (b"content-type", b"content-encoding", b"content-language")
NOT_UTF_8 = re.compile("[\udc80-\udcff]")


class FetchCall(BaseModel, defer_build=True):
    """The arguments of a guest's `fetch`."""

    url: str
    method: str = Field(max_length=50)
    headers: list[tuple[str, str]]
    body: str
    """The body in base64."""
    redirect: Literal["follow", "manual", "error"]
    timeout: float | None = Field(None, gt=0)
    header_charset: Literal["utf-8", "latin-1"] = "utf-8"


class Fetcher:
    """Runs `fetch` calls, and tracks those under way so that a guest can give up on one."""

    def __init__(self, reply_limit: ByteSize) -> None:
        self._reply_limit = reply_limit
        self._under_way: dict[tuple[str | None, str], asyncio.Future[None]] = {}

    async def fetch(self, requester: Requester, broker: Broker, asked: JsonObject) -> JsonObject:
        """Returns the reply or its `failure`. With `give_up`, abandons the call of that `id`."""
        key = (innermost(current_scopes(), "execution"), str(asked.get("id")))
        if asked.get("give_up"):
            if (gone := self._under_way.get(key)) and not gone.done():
                gone.set_result(None)
            return {}
        self._under_way[key] = gone = asyncio.Future()
        try:
            return await self._follow(requester, broker, asked, gone)
        finally:
            self._under_way.pop(key, None)
            gone.cancel()

    async def _follow(
        self, requester: Requester, broker: Broker, asked: JsonObject, gone: asyncio.Future[None]
    ) -> JsonObject:
        """Sends a request and follows its redirects. A failure is returned, not raised."""
        answered: list[Request] = []
        try:
            call = _parse(asked)
            request = _first_request(call)
            while True:
                client = _Collector(self._reply_limit, request.method, gone)
                received = await _request_in_time(requester, broker, request, client, call.timeout)
                location = received.status in REDIRECTS and header(received.headers, b"location")
                if not location or call.redirect == "manual":
                    return _answer(request, received) | {"redirected": bool(answered)}
                answered.append(request)
                if call.redirect == "error":
                    raise InvalidInput('The request says redirect: "error".')
                if len(answered) > MOST_REDIRECTS:
                    raise LimitExceeded(f"fetch follows at most {MOST_REDIRECTS} redirects.")
                request = _redirected(request, received.status, location)
        except InvalidInput as error:
            failure = RequestFailed(str(error), "refused", "invalid_input")
        except RequestFailed as error:
            failure = error
        message, outcome = str(failure), failure.outcome
        if answered:
            message = f"{answered[-1].origin.authority} answered with a redirect. {message}"
            # `refused` promises that nothing was sent.
            outcome = "failed" if outcome == "refused" else outcome
        return {"failure": message, "outcome": outcome, "error_code": failure.code}


@dataclass
class _Collector:
    """The client of a `fetch`. It reads a reply whole, and decompresses it."""

    limit: ByteSize
    method: str
    gone: asyncio.Future[None]
    has_reply: bool = False

    async def take(self, response: Response, abort: Callable[[], None]) -> bytes:
        self.has_reply = True
        pieces = response.pieces
        if _is_decoded(self.method, response):
            pieces = decompressed(pieces, *compressions(response.headers))
        too_large = f"fetch takes at most {self.limit.human_readable()} (--message-limit)."
        return await read_whole(pieces, self.limit, too_large)


async def _request_in_time(
    requester: Requester,
    broker: Broker,
    request: Request,
    client: _Collector,
    timeout: float | None,
) -> FinishedReply:
    if timeout is None:
        return await requester.request(broker, request, client)
    try:
        async with WorkContext().timeout(timeout):  # A wait for approval doesn't count.
            return await requester.request(broker, request, client)
    except TimeoutError:
        message = f"{request.origin.authority} gave no whole reply within {timeout:g} s."
        outcome: Outcome = "failed" if request.is_read else "unknown"
        raise RequestFailed(message, outcome, "no_answer") from None


def _parse(asked: JsonObject) -> FetchCall:
    try:
        return FetchCall.model_validate(asked)
    except ValidationError as error:
        raise InvalidInput(f"Bad request. {describe_problems(error)}.") from None


def _first_request(call: FetchCall) -> Request:
    charset = call.header_charset
    given = [
        (name.encode(), value.strip(" \t\r\n").encode(charset, "replace"))
        for name, value in call.headers
    ]
    if sum(len(name) + len(value) for name, value in given) > MAX_HEAD_BYTES:
        raise LimitExceeded(f"A request's headers may have at most {MAX_HEAD_BYTES:,} bytes.")
    method = call.method.upper()
    try:
        body = base64.b64decode(call.body, validate=True)
        h11.Request(method=method, target="/", headers=given, http_version="1.0")
    except (h11.LocalProtocolError, binascii.Error, UnicodeError) as error:
        raise InvalidInput(f"Bad request: {str(error)[:200]}.") from None
    if method == "CONNECT" or header(given, b"upgrade"):
        raise InvalidInput("fetch opens no tunnels or WebSockets: it makes plain HTTP requests.")
    url = _url(call.url)
    if url.userinfo and not header(given, b"authorization"):
        login = base64.b64encode(f"{url.username}:{url.password}".encode())
        given.append((b"Authorization", b"Basic " + login))
    defaults = without(DEFAULT_HEADERS, [name.lower() for name, _ in given])
    # runwright decompresses the reply, so the guest doesn't choose the encoding.
    encoding = b"identity" if header(given, b"range") else b"gzip"
    headers = without(end_to_end(given), [b"accept-encoding"])
    headers += [*defaults, (b"Accept-Encoding", encoding)]
    return Request(method, _origin(url), url.raw_path, headers, body)


def _redirected(request: Request, status: int, location: bytes) -> Request:
    text = location.decode(errors="surrogateescape")
    text = NOT_UTF_8.sub(lambda byte: f"%{ord(byte[0]) & 0xFF:X}", text)
    url = _url(text, base=request.url)
    origin, headers = _origin(url), request.headers
    if origin != request.origin:
        headers = [each for each in without(headers, CREDENTIALS) if not has_placeholder(*each)]
    request = replace(request, origin=origin, target=url.raw_path, headers=headers)
    is_seen_other = status == 303 and request.method != "HEAD"
    if is_seen_other or (status in (301, 302) and request.method == "POST"):
        return replace(request, method="GET", headers=without(headers, BODY_HEADERS), body=b"")
    return request


def _url(text: str, base: str | None = None) -> httpx2.URL:
    try:
        url = httpx2.URL(base).join(text.strip()) if base else httpx2.URL(text.strip())
    except (httpx2.InvalidURL, ValueError) as error:
        raise InvalidInput(f"Bad URL: {str(error)[:200].rstrip('.')}.") from None
    if url.scheme not in DEFAULT_PORTS or not url.raw_host:
        raise InvalidInput("A URL starts with https:// or http://, and then its host.")
    return url


def _origin(url: httpx2.URL) -> Origin:
    port = "" if url.port is None else f":{url.port}"
    try:
        return Origin.parse(url.scheme, join_host(url.raw_host.decode(), None) + port)
    except InvalidInput as error:
        raise InvalidInput(f"Bad URL: {error}.") from None


def _is_decoded(method: str, reply: Response | FinishedReply) -> bool:
    """Whether `fetch` decompresses a reply. It can't if the reply is only a range of the body."""
    is_whole = has_body(method, reply.status) and not is_part(reply.status, reply.headers)
    return is_whole and bool(compressions(reply.headers))


def _answer(request: Request, received: FinishedReply) -> JsonObject:
    """Returns a reply as the guest gets it, with headers that describe the decompressed body."""
    headers = received.headers
    if _is_decoded(request.method, received):
        headers = without(headers, [b"content-encoding"])
    if (length := received.content_length(request.method)) is not None:
        headers = [*headers, (b"Content-Length", b"%d" % length)]
    reply = replace(received, headers=headers, body=received.body or b"")
    return reply.to_json() | {"url": request.url, "status": received.status}
