"""Sends an entry's requests, each write at most once, and turns the replies into results."""

import asyncio
import base64
import contextlib
import email.message
import json
import math
import re
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote, urljoin, urlsplit

from runwright import __version__
from runwright.errors import InvalidInput, RunwrightError, Unavailable
from runwright.gate.results import GATEWAY_DOUBTS, OutcomeUnknown, Reply
from runwright.json_values import JsonObject
from runwright.secret_filter import SecretFilter
from runwright.settings.hosts import HostPattern
from runwright.settings.tools import ToolSettings
from runwright.tools.openapi.address import LOOPBACK, ApiAddress, login_header
from runwright.tools.openapi.arguments import JSON_TYPE, TEXT_TYPE
from runwright.tools.openapi.document import MOST_SPEC_BYTES, SpecError
from runwright.tools.openapi.requests import ApiOperation, Part
from runwright.transport.addresses import AddressRule
from runwright.transport.compression import compressions, decompressed
from runwright.transport.messages import Origin, Request, Response, as_text, header, read_whole
from runwright.transport.upstream import Upstream
from runwright.work import WorkContext

MOST_REDIRECTS = 10
MOST_CONNECTIONS = 32
SHOWN_CHARACTERS = 2000
REDIRECTS = (301, 302, 303, 307, 308)
IN_A_URL = "!$%&'()*+,/:;=?@[]"
HIDDEN_HEADER = re.compile(
    r"set-cookie2?|content-encoding|vary|server|access-control-.*|cross-origin-.*|.*-policy"
    r"|strict-transport-security|report-to|nel"
    r"|x-frame-options|x-xss-protection|x-content-type-options"
)
"""The headers that hold a session, or that only a browser or the connection needs."""


class NeedsKeys(SpecError):
    """The spec is served only to those who have signed in."""


@dataclass
class _Transfer:
    """One request, and as much of its reply as has come."""

    request: Request
    has_gone_out: bool = False
    response: Response | None = None
    body: bytes | None = None
    problem: str = ""
    """Why there is no body, as a clause."""


class ApiClient:
    def __init__(self, address: ApiAddress, settings: ToolSettings) -> None:
        self._address = address
        self._settings = settings
        # The operator has named the address, so it may be private. Each call has its own timeout.
        rule = AddressRule([*map(HostPattern, LOOPBACK)], "", 0, allows_private=True)
        self._upstream = Upstream(rule, math.inf)
        self._slots = asyncio.Semaphore(MOST_CONNECTIONS)

    async def call(self, operation: ApiOperation, arguments: JsonObject) -> Reply:
        name, settings = self._address.name, self._settings
        transfer = _Transfer(self._request(operation, arguments))
        try:
            async with WorkContext().timeout(settings.tool_timeout), self._slots:
                await self._run(
                    transfer,
                    self._address.query,
                    settings.tool_result_limit,
                    is_read=operation.read_only,
                )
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
        headers = (address.headers if with_keys else {}) | login_header(address.spec)
        headers["accept"] = "application/json, application/yaml, */*"
        query = address.query if with_keys else ""
        transfer = _Transfer(_request("GET", address.spec, query, headers))
        try:
            async with asyncio.timeout(seconds):
                await self._run(transfer, query, MOST_SPEC_BYTES, is_read=True)
        except TimeoutError:
            transfer.problem = f"it took over {seconds:g} s (--tool-connect-timeout)"
        if (response := transfer.response) is None or transfer.body is None:
            raise SpecError(transfer.problem)
        if response.status < 300:
            return address.secrets.redacted(transfer.body)
        answer = f"it answered {_status_line(response)}"
        if response.status in (401, 403):
            raise NeedsKeys(f'{answer}. Check the entry\'s "headers"')
        location = as_text(response.headers).get("location", "").partition("?")[0][:300]
        raise SpecError(
            f"{answer}. Check its URL" + (f": it is now {location}" if location else "")
        )

    def close(self) -> None:
        self._upstream.close()

    def _request(self, operation: ApiOperation, arguments: JsonObject) -> Request:
        address, message = self._address, operation.message(arguments)
        headers, body = message.headers | address.headers, message.content or b""
        if message.cookies:
            headers["cookie"] = "; ".join([*address.cookies, *message.cookies])
        if message.parts:
            headers["content-type"], body = _multipart(message.parts)
        elif message.headers.get("content-type", "application/json") != "application/json":
            # People put JSON's type in the entry, which would mislabel a form or a file.
            headers["content-type"] = message.headers["content-type"]
        url = f"{operation.base_url}{message.path}?{'&'.join(message.query)}"
        return _request(operation.method, url, address.query, headers, body)

    async def _run(self, transfer: _Transfer, query: str, limit: int, *, is_read: bool) -> None:
        """Sends a request, follows its redirects, and notes in `transfer` what came of it."""
        # A request to this machine must not take its keys through the server's proxy.
        is_local = transfer.request.origin.host in LOOPBACK
        try:
            for _ in range(MOST_REDIRECTS):
                transfer.has_gone_out, transfer.response = True, None
                request = transfer.request
                sending = self._upstream.send(request, has_secret=is_local, is_write=not is_read)
                async with sending as (response, _abort):
                    transfer.response = response
                    if not (target := _redirect(request, response, is_read)):
                        pieces = decompressed(response.pieces, *compressions(response.headers))
                        too_large = f"it is over the limit of {limit:,} bytes"
                        transfer.body = await read_whole(pieces, limit, too_large)
                        return
                transfer.request = replace(request, target=_target(target, query))
            transfer.problem = f"it redirected {MOST_REDIRECTS} times"
        except OutcomeUnknown as error:
            transfer.problem = str(error).partition(": ")[2].rstrip(".")
        except RunwrightError as error:
            transfer.has_gone_out = transfer.response is not None
            transfer.problem = str(error).rstrip(".")

    def _reply(self, operation: ApiOperation, response: Response, transfer: _Transfer) -> Reply:
        address, status = self._address, response.status
        is_done = status < 300 or status == 304 or (status == 303 and not operation.read_only)
        secrets = address.secrets if is_done else address.in_errors
        shown = as_text(secrets.headers(response.headers))
        headers = {name: text for name, text in shown.items() if not HIDDEN_HEADER.fullmatch(name)}
        body = secrets.redacted(transfer.body or b"")
        if is_done and transfer.body is None:
            lost = f"{address.name!r} answered {_status_line(response)}, but its reply is lost"
            lost = address.redacted(f"{lost}: {transfer.problem}.")
            if operation.read_only:
                return Reply(error=lost, status=status, headers=headers)
            # The write stays `ok`, so that a job doesn't send it again.
            return Reply(status=status, headers=headers, logs=[lost])
        is_file = operation.gives_file and is_done
        text = None if is_file else _text(body, headers.get("content-type", ""), secrets)
        data = _data(body, text, headers, operation) if body or is_file else None
        if is_done:
            return Reply(data, status=status, headers=headers)
        path = unquote(transfer.request.target.partition(b"?")[0])
        error = address.redacted(f"{_status_line(response)} from {operation.method} {path}")
        said = _said(body.decode(errors="replace") if text is None else text, headers)
        error += f": {said}" if said else "."
        if status in REDIRECTS and "location" in headers:
            error += (
                f" Its redirect to {headers['location'].partition('?')[0][:300]} was not followed."
                " The result's `headers` have the whole `location`."
            )
        # A service answers 302 both when it has taken a write and when it wants a sign-in.
        if not operation.read_only and status in (302, *GATEWAY_DOUBTS):
            raise OutcomeUnknown(error)
        return Reply(data, error, status=status, headers=headers)


def _request(
    method: str, url: str, query: str, headers: dict[str, str], body: bytes = b""
) -> Request:
    headers = {"user-agent": f"runwright/{__version__}", **headers, "accept-encoding": "gzip"}
    encoded = [(name.encode(), value.strip().encode()) for name, value in headers.items()]
    return Request(method, _origin(url), _target(url, query), encoded, body)


def _origin(url: str) -> Origin:
    parts = urlsplit(url)
    return Origin.parse(parts.scheme, parts.netloc.rpartition("@")[2])


def _target(url: str, query: str) -> bytes:
    """Returns a URL's path and query, with the pairs of the entry's `query` that it lacks."""
    parts = urlsplit(url)
    pairs = [*filter(None, parts.query.split("&"))]
    names = {pair.partition("=")[0] for pair in pairs}
    pairs += [pair for pair in query.split("&") if pair and pair.partition("=")[0] not in names]
    return quote((parts.path or "/") + "?" * bool(pairs) + "&".join(pairs), IN_A_URL).encode()


def _multipart(parts: list[Part]) -> tuple[str, bytes]:
    """Returns a multipart body's media type, and the body."""
    import httpx2

    request = httpx2.Request("POST", "/", files=parts)
    return request.headers["content-type"], request.read()


def _redirect(request: Request, response: Response, is_read: bool) -> str | None:
    """Returns the URL of a redirect that asks for the same request to the same origin.

    A write that became a GET would seem to succeed with nothing done.
    """
    followed = REDIRECTS if is_read and request.method in ("GET", "HEAD") else (307, 308)
    if response.status in followed and (location := header(response.headers, b"location")):
        with contextlib.suppress(ValueError, KeyError, InvalidInput):
            url = urljoin(request.url, quote(location, IN_A_URL + "#"))
            return url if _origin(url) == request.origin else None
    return None


def _status_line(response: Response) -> str:
    return f"HTTP {response.status} {response.reason.decode('latin-1')}".strip()


def _data(
    body: bytes, text: str | None, headers: dict[str, str], operation: ApiOperation
) -> object:
    """Returns a body as parsed JSON, as text or as a file, whatever the spec promised."""
    media_type = headers.get("content-type", "")
    if text is not None:
        is_promised = JSON_TYPE.fullmatch(operation.accept) and text.lstrip()[:1] in "{["
        if JSON_TYPE.fullmatch(media_type) or is_promised:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(text, strict=False)
        return text
    file = {"base64": base64.b64encode(body).decode(), "content_type": media_type}
    filename = _parsed("content-disposition", headers.get("content-disposition", "")).get_filename()
    # Code will join it to a folder, so it must not lead out of that.
    filename = re.split(r"[/\\]", filename or "")[-1]
    return file | {"filename": filename} if filename.strip(".") else file


def _text(body: bytes, media_type: str, secrets: SecretFilter) -> str | None:
    if media_type and not TEXT_TYPE.match(media_type.lower()):
        return None
    charset = _parsed("content-type", media_type).get_content_charset("utf-8")
    try:
        if charset != "utf-8":  # The keys could not be found in it so far.
            body = secrets.redacted(body.decode(charset).encode())
        return body.decode("utf-8-sig")
    except (LookupError, ValueError):
        return body.decode(errors="replace") if JSON_TYPE.fullmatch(media_type) else None


def _said(text: str, headers: dict[str, str]) -> str:
    """Returns the start of an error in the service's own words, without a page's markup."""
    text = text[: 20 * SHOWN_CHARACTERS]
    if "html" in headers.get("content-type", ""):
        text = re.sub(r"(?is)<(script|style)\b.*?(</\1>|$)|<[^<>]*>", " ", text)
    return " ".join(text.split())[:SHOWN_CHARACTERS]


def _parsed(name: str, value: str) -> email.message.Message:
    message = email.message.Message()
    message[name] = value
    return message
