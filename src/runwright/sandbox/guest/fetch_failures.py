"""Makes an HTTP error status count as a failed call, which raises unless the code checks it."""

from __future__ import annotations

import re
import sys
from typing import Any

from . import failures, fetching
from .fetching import Reply
from .link import Link
from .sandbox_py import FetchError

CHECKS = ("status", "status_code", "ok", "reason", "raise_for_status", "__dict__")
"""Code has looked at an error status once it has read one of these attributes of the reply."""
BODY = ("content", "text", "json")
READ_WITH_A_CHECK = re.compile(r".*\.(content|text|json\(\))\S*[ \t].*\.(status|ok\b|reason)")
"""Matches `print(reply.text, reply.status)` and its like."""
LOGIN_OR_QUERY = re.compile(r"(?<=//)[^/?#]*@|[?#].*", re.DOTALL)
"""These parts of a URL may hold a key, so errors leave them out."""


class FailedReply(failures.Failed, Reply):
    """A reply with an error status. A copy of it is a plain `Reply`."""

    def __init__(self, name: str, reply: Reply) -> None:
        super().__init__(*_fields_of(reply))
        message = f"{name} failed: HTTP {reply.status} {reply.reason}: {reply.text[:500].strip()}"
        self._failure = failures.Failure(FetchError(message.removesuffix(": ")))

    def __getattribute__(self, name: str) -> Any:
        if name in CHECKS:
            self._failure.mark_checked()
        elif name in BODY and (reader := sys._getframe(1)).f_globals is not vars(fetching):
            self._failure.before_data_is_read(reader, READ_WITH_A_CHECK)
        return super().__getattribute__(name)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return Reply, _fields_of(self)


async def fetch(link: Link, url: object, **options: Any) -> Reply:
    has_body = any(options.get(each) is not None for each in ("json", "data", "content"))
    method = str(options.get("method") or ("POST" if has_body else "GET")).upper()
    name = f"{method} {LOGIN_OR_QUERY.sub('', str(url))[:200]}"
    with failures.Call(name):
        if method not in ("GET", "HEAD"):
            failures.passed_on(options.get("json"))
            failures.before_write(name)
        reply = await fetching.fetch(link, url, **options)
    return reply if reply.ok else FailedReply(name, reply)


def _fields_of(reply: Reply) -> tuple[Any, ...]:
    return reply.url, reply.status, reply.reason, [*reply.headers.items()], reply.content
