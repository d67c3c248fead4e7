"""Tells the operator's webhook that something needs a person."""

import asyncio
import contextvars
import logging
from typing import Any

from tenacity import retry, stop_after_attempt, wait_exponential

from runwright.settings import Settings

TIMEOUT_SECONDS = 10
TRIES = 3
CLOSE_SECONDS = 3

logger = logging.getLogger(__name__)


class Webhook:
    def __init__(self, settings: Settings) -> None:
        self._url = settings.webhook_url
        self._posts: set[asyncio.Task[None]] = set()

    def send(self, event: str, user: str, text: str, **fields: Any) -> None:
        """Posts JSON in the background. Chat services show `text`. A failure is only logged."""
        if self._url:
            body = {"event": event, "user": user, "text": text, **fields}
            posting = self._post(self._url.get_secret_value(), body)
            task = asyncio.create_task(posting, context=contextvars.Context())
            self._posts.add(task)
            task.add_done_callback(self._posts.discard)

    async def aclose(self) -> None:
        if self._posts:
            _, late = await asyncio.wait(self._posts, timeout=CLOSE_SECONDS)
            for task in late:
                task.cancel()

    async def _post(self, url: str, body: dict[str, Any]) -> None:
        import httpx2

        @retry(stop=stop_after_attempt(TRIES), wait=wait_exponential(0.5), reraise=True)
        async def post() -> None:
            async with httpx2.AsyncClient(timeout=TIMEOUT_SECONDS) as http:
                (await http.post(url, json=body)).raise_for_status()

        # The address is a secret, and an error's own text may hold it.
        try:
            await post()
        except httpx2.HTTPStatusError as error:
            logger.warning("The webhook answered HTTP %d.", error.response.status_code)
        except Exception as error:
            logger.warning("The webhook can't be reached (%s).", type(error).__name__)
