"""The addresses that messages go to: Apprise's services, the webhook and the outside monitor.

An address is a secret, so no library's log line or error text is passed on.
"""

import asyncio
import contextlib
import functools
import hashlib
import html
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from runwright.alerts.outbox import ChannelKind
from runwright.clock import local_time, now
from runwright.errors import Unavailable
from runwright.http_retries import is_transient, retry_after
from runwright.json_values import JsonObject
from runwright.settings.alerts import AlertSettings
from runwright.tls import verifying_context

if TYPE_CHECKING:
    import httpx2

TIMEOUT_SECONDS = 10
APPRISE_SECONDS = 60
LATE = timedelta(minutes=10)
GOOGLE_CHAT = re.compile(r"/v1/spaces/[^/]+/messages\?")
LOGGERS_OF_URLS = ("httpx2", "urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry")

_is_sending = ContextVar("is_sending", default=False)


class NotDelivered(Unavailable):
    """A channel didn't take a message. The text says why, and has no part of the address."""

    def __init__(self, problem: str, *, is_final: bool = False, wait: float = 0) -> None:
        super().__init__(problem)
        self.is_final = is_final
        """Whether this message is refused for good."""
        self.wait = wait
        """The seconds that the receiver has asked for."""


@dataclass(frozen=True)
class AlertChannel:
    kind: ChannelKind
    name: str
    """How a person knows it, such as `--notify 2 (slack)`."""
    url: str = field(repr=False)
    send: Callable[[JsonObject], Awaitable[None]] = field(repr=False)
    """Sends one message, or raises `NotDelivered`."""

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.kind} {self.url}".encode()).hexdigest()[:12]


def notification(level: str, title: str, body: str, path: str) -> JsonObject:
    """Builds a message for Apprise. `path` is the place on the web page that it links to."""
    return {"level": level, "title": title, "body": body, "path": path, "at": now().isoformat()}


def apprise_channels(settings: AlertSettings, site: str) -> list[AlertChannel]:
    urls = enumerate((each.get_secret_value() for each in settings.notify), 1)
    return [_apprise_channel(number, url, site) for number, url in urls]


def _apprise_channel(number: int, url: str, site: str) -> AlertChannel:
    async def send(message: JsonObject) -> None:
        at = datetime.fromisoformat(message["at"])
        late = f"This is from {local_time(at, zone=True)}.\n" if now() - at > LATE else ""
        body = f"{late}{_defused(message['body'])}\n{site}{message['path']}"
        await asyncio.to_thread(_notify, url, message["level"], _defused(message["title"]), body)

    return AlertChannel("notify", f"--notify {number} ({url.partition(':')[0]})", url, send)


def webhook_channel(url: str) -> AlertChannel:
    async def send(event: JsonObject) -> None:
        body = event | _for_chat(event["text"])
        if GOOGLE_CHAT.search(url):  # Google Chat refuses members that it doesn't know.
            body = {"text": body["text"]}
        headers = {"Webhook-Id": event["id"]}
        async with request("POST", url, json=body, headers=headers) as reply:
            check(reply, may_be_final=True)

    return AlertChannel("webhook", "--webhook-url", url, send)


def heartbeat_channel(url: str) -> AlertChannel:
    async def send(_message: JsonObject) -> None:
        async with request("GET", url, follow_redirects=True) as reply:
            check(reply)

    return AlertChannel("heartbeat", "--heartbeat-url", url, send)


@contextlib.asynccontextmanager
async def request(method: str, url: str, **options: Any) -> "AsyncIterator[httpx2.Response]":
    """Makes an HTTP request, and leaves its body unread."""
    import httpx2

    _keep_urls_out_of_logs()
    sending = _is_sending.set(True)
    try:
        async with (
            httpx2.AsyncClient(timeout=TIMEOUT_SECONDS, verify=verifying_context()) as http,
            http.stream(method, url, **options) as reply,
        ):
            yield reply
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
        raise NotDelivered(f"can't be reached ({type(error).__name__})") from None
    finally:
        _is_sending.reset(sending)


def check(reply: "httpx2.Response", *, may_be_final: bool = False) -> None:
    """Raises `NotDelivered` for an error status. Only with `may_be_final` can it be final."""
    if not reply.is_success:
        is_final = may_be_final and not is_transient(reply.status_code)
        wait = retry_after(reply.headers) or 0
        raise NotDelivered(f"answered HTTP {reply.status_code}", is_final=is_final, wait=wait)


def check_apprise_url(url: str) -> Any:
    """Returns Apprise with the service of `url` loaded, or raises."""
    import apprise

    _keep_urls_out_of_logs()
    # Without these, some services would show Apprise's name, and fetch its logo.
    names: JsonObject = {"app_id": "runwright", "app_desc": "runwright", "app_url": ""}
    asset = apprise.AppriseAsset(**names, image_url_mask="", image_url_logo="", image_path_mask="")
    client = apprise.Apprise(asset=asset)
    if not client.add(url):
        raise NotDelivered("is no URL that Apprise can use. Compare it with Apprise's own manual")
    return client


def _notify(url: str, level: str, title: str, body: str) -> None:
    _is_sending.set(True)  # The thread has a copy of the context.
    client = check_apprise_url(url)
    with client.notify(body, title, level, body_format="text", timeout=APPRISE_SECONDS) as result:
        if not result:
            said = " ".join(entry.message for entry in result.logs())
            status = re.search(r"error=([345]\d\d)\b", said)
            raise NotDelivered(
                f"answered HTTP {status[1]}" if status else "can't be reached, or refused it"
            )


@functools.cache
def _keep_urls_out_of_logs() -> None:
    logging.getLogger("apprise").propagate = False
    for name in LOGGERS_OF_URLS:
        logging.getLogger(name).addFilter(lambda _record: not _is_sending.get())


def _defused(text: str) -> str:
    """Breaks up mentions and Markdown's [text](link) with a zero-width space."""
    return re.sub(r"(?<![a-zA-Z0-9])@|@(?=everyone|here)|](?=\()|<(?=[!#])", "\\g<0>\u200b", text)


def _for_chat(text: str) -> JsonObject:
    """Returns the members that chat services show, escaped so that no one gets mentioned."""
    return {
        "text": html.escape(_defused(text), quote=False),  # Slack's mentions are in angle brackets.
        "content": re.sub(r"[\\*_~`|<\[]", r"\\\g<0>", text),  # Discord shows this one.
        "allowed_mentions": {"parse": []},
    }
