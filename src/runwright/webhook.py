"""Tells the operator's webhook that something needs a person."""

import asyncio
import html
import logging
import re
import uuid
from typing import Any

from runwright.concurrency import TaskSet
from runwright.http_retries import is_transient, retry_after
from runwright.json_values import JsonObject
from runwright.settings.approvals import ApprovalSettings

TIMEOUT_SECONDS = 10
PAUSES = (0.5, 1)
"""Seconds between the tries, unless the receiver asks for more."""
LONGEST_PAUSE = 600
CLOSE_SECONDS = 3
GOOGLE_CHAT = re.compile(r"/v1/spaces/[^/]+/messages\?")

logger = logging.getLogger(__name__)


class Webhook:
    def __init__(self, settings: ApprovalSettings) -> None:
        self._url = settings.webhook_url
        self._posts = TaskSet()

    def send(self, event: str, user: str, text: str, **fields: Any) -> None:
        """Posts JSON in the background. Chat services show `text`. A failure is only logged."""
        if self._url:
            url, message_id = self._url.get_secret_value(), uuid.uuid4().hex
            body = {"id": message_id, "event": event, "user": user, **_for_chat(text), **fields}
            if GOOGLE_CHAT.search(url):  # Google Chat refuses members that it doesn't know.
                body = {"text": body["text"]}
            self._posts.start(_post(url, message_id, body))

    async def aclose(self) -> None:
        await self._posts.wait(CLOSE_SECONDS)
        for _ in range(await self._posts.aclose()):
            logger.warning("A message to the webhook was given up, since runwright is ending.")


def _for_chat(text: str) -> JsonObject:
    """Returns the members that chat services show, escaped so that no one gets mentioned."""
    # A zero-width space breaks up Mattermost's @channel, and Markdown's [text](link).
    plain = re.sub(r"(?<![a-zA-Z0-9])@|](?=\()", "\\g<0>\u200b", text)
    return {
        "text": html.escape(plain, quote=False),  # Slack's mentions are in angle brackets.
        "content": re.sub(r"[\\*_~`|<\[]", r"\\\g<0>", text),  # Discord shows this one.
        "allowed_mentions": {"parse": []},
    }


async def _post(url: str, message_id: str, body: JsonObject) -> None:
    import httpx2

    for pause in (*PAUSES, None):
        try:
            async with (
                httpx2.AsyncClient(timeout=TIMEOUT_SECONDS) as http,
                http.stream("POST", url, json=body, headers={"Webhook-Id": message_id}) as response,
            ):
                if response.is_success:
                    return
        except Exception as error:  # The address is a secret, and an error's own text may hold it.
            problem, may_retry, asked = f"can't be reached ({type(error).__name__})", True, 0.0
        else:
            problem = f"answered HTTP {response.status_code}"
            may_retry, asked = (
                is_transient(response.status_code),
                retry_after(response.headers) or 0,
            )
        if pause is None or not may_retry or asked > LONGEST_PAUSE:
            break
        await asyncio.sleep(max(pause, asked))
    logger.warning("The webhook %s, so it didn't get a message. Check --webhook-url.", problem)
