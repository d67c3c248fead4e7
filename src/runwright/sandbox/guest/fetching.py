"""Implements `sandbox_py.fetch`, whose requests the host sends.

An error status counts as a failed call, which raises unless the code checks it.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import itertools
import json
import re
import sys
from typing import Any
from urllib.parse import urlencode

from . import failures, items
from .link import Link
from .sandbox_py import FetchError, Headers

CHECKS = ("status", "status_code", "ok", "reason", "raise_for_status", "__dict__")
"""Code has looked at an error status once it has read one of these attributes of the reply."""
BODY = ("content", "text", "json")
READ_WITH_A_CHECK = re.compile(r".*\.(content|text|json\(\))\S*[ \t].*\.(status|ok\b|reason)")
"""Matches `print(reply.text, reply.status)` and its like."""
LOGIN_OR_QUERY = re.compile(r"(?<=//)[^/?#]*@|[?#].*", re.DOTALL)
"""These parts of a URL may hold a key, so errors leave them out."""

_ids = itertools.count()


class Reply:
    def __init__(
        self, url: str, status: int, reason: str, headers: list[list[str]], content: bytes
    ) -> None:
        self.url = url
        """The final URL, after any redirects."""
        self.status = status
        self.reason = reason
        self.content = content
        self.headers = Headers()
        for name, value in headers:
            earlier = self.headers.get(name)
            self.headers[name.lower()] = value if earlier is None else f"{earlier}, {value}"

    @property
    def status_code(self) -> int:
        """The status, under the name that `requests` and `httpx` use."""
        return self.status

    @property
    def ok(self) -> bool:
        return self.status < 400

    @property
    def text(self) -> str:
        charset = re.search(r'charset="?([\w-]+)', self.headers.get("content-type", ""), re.I)
        try:
            text = self.content.decode(charset[1] if charset else "utf-8", "replace")
        except LookupError:
            text = self.content.decode("utf-8", "replace")
        return text.removeprefix("\ufeff")

    def json(self) -> Any:
        return json.loads(self.text)

    def raise_for_status(self) -> Reply:
        if not self.ok:
            raise FetchError(f"HTTP {self.status} {self.reason} from {self.url}: {self.text[:500]}")
        return self

    def __repr__(self) -> str:
        return f"<Reply {self.status} from {self.url}, {len(self.content):,} bytes>"


class FailedReply(failures.Failed, Reply):
    """A reply with an error status. A copy of it is a plain `Reply`."""

    def __init__(self, name: str, reply: Reply) -> None:
        super().__init__(*_fields_of(reply))
        message = f"{name} failed: HTTP {reply.status} {reply.reason}: {reply.text[:500].strip()}"
        self._failure = failures.Failure(FetchError(message.removesuffix(": ")))

    def __getattribute__(self, name: str) -> Any:
        if name in CHECKS:
            self._failure.mark_checked()
        elif name in BODY and (reader := sys._getframe(1)).f_globals is not globals():
            self._failure.before_data_is_read(reader, READ_WITH_A_CHECK)
        return super().__getattribute__(name)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return Reply, _fields_of(self)


async def fetch(
    link: Link,
    url: object,
    *,
    method: str | None = None,
    headers: Any = (),
    params: Any = None,
    auth: tuple[str, str] | None = None,
    json: Any = None,
    data: Any = None,
    content: bytes | str | None = None,
    timeout: float | None = None,
    follow_redirects: bool = True,
) -> Reply:
    body, content_type = _body(json, data, content)
    method = method or ("GET" if body is None else "POST")
    address = str(url).partition("#")[0]
    if params:
        address += ("&" if "?" in address else "?") + _form(params)
    order = {
        "id": next(_ids),
        "url": address,
        "method": method,
        "headers": _headers(headers, content_type, auth),
        "body": _in_base64(body or b""),
        "redirect": "follow" if follow_redirects else "manual",
        "timeout": timeout,
    }
    name = f"{str(method).upper()} {LOGIN_OR_QUERY.sub('', str(url))[:200]}"
    with failures.InFlight(name):
        if str(method).upper() not in ("GET", "HEAD"):
            failures.passed_on(json)
            failures.before_write(name)
        reply = await _send(link, order)
    return reply if reply.ok else FailedReply(name, reply)


async def _send(link: Link, order: dict[str, Any]) -> Reply:
    try:
        got = await link.ask_async("fetch", order=order, **items.place())
    except asyncio.CancelledError:
        # The host must know, or it would send a retry of this request as a new one.
        with contextlib.suppress(Exception):
            await link.ask_async("fetch", order={"id": order["id"], "give_up": True})
        raise
    if "failure" in got:
        raise FetchError(got["failure"], got["outcome"], got["error_code"])
    received = base64.b64decode(got["body"])
    return Reply(got["url"], got["status"], got["reason"], got["headers"], received)


def _fields_of(reply: Reply) -> tuple[Any, ...]:
    return reply.url, reply.status, reply.reason, [*reply.headers.items()], reply.content


def _headers(
    headers: Any, content_type: str | None, auth: tuple[str, str] | None
) -> list[tuple[str, str]]:
    given = [(str(name), _text(value)) for name, value in _pairs(headers)]
    login = auth and f"Basic {_in_base64(':'.join(auth).encode())}"
    for name, value in (("Content-Type", content_type), ("Authorization", login)):
        if value and all(each.lower() != name.lower() for each, _ in given):
            given.append((name, value))
    return given


def _body(as_json: Any, data: Any, content: Any) -> tuple[bytes | None, str | None]:
    """Returns the request's body and its content type."""
    if sum(each is not None for each in (as_json, data, content)) > 1:
        raise TypeError("fetch takes only one of json, data and content.")
    if as_json is not None:
        return json.dumps(as_json, allow_nan=False).encode(), "application/json"
    if data is not None and not isinstance(data, (str, bytes)):
        return _form(data).encode(), "application/x-www-form-urlencoded"
    raw = content if data is None else data
    if not (raw is None or isinstance(raw, (str, bytes, bytearray, memoryview))):
        raise TypeError(f"content is text or bytes, not {type(raw).__name__}. Did you mean json=?")
    return raw.encode() if isinstance(raw, str) else None if raw is None else bytes(raw), None


def _pairs(fields: Any) -> list[tuple[Any, Any]]:
    """Returns the items of a mapping or a list of pairs, without those whose value is None."""
    pairs = fields.items() if hasattr(fields, "items") else fields or ()
    return [(name, value) for name, value in pairs if value is not None]


def _form(fields: Any) -> str:
    if isinstance(fields, str):
        return fields
    pairs = _pairs(fields)
    spelled = [(name, str(v).lower() if isinstance(v, bool) else v) for name, v in pairs]
    return urlencode(spelled, doseq=True)


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
