"""Calls Composio's API. Its SDK blocks and takes seconds to import, so it runs on threads."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from runwright.errors import NotFound, RunwrightError, Unavailable
from runwright.gate.results import OutcomeUnknown, Reply
from runwright.json_values import JsonObject
from runwright.settings.tools import ToolSettings
from runwright.tools.source import Tool, reason_in

if TYPE_CHECKING:
    from composio import Composio
    from composio_client import APIError

T = TypeVar("T")

THREADS = 32
PAGE_SIZE = 500
SHOWN_CHARACTERS = 500
EXPLAINING = ("message", "errors", "suggested_fix")
UNREADABLE = "Composio's answer can't be read."


@dataclass(frozen=True)
class ConnectedAccount:
    id: str
    status: str
    problem: str | None


class Gateway:
    def __init__(self, settings: ToolSettings) -> None:
        self._api_keys: list[str] = []
        """The keys that have been used. The last is that of `_sdk`."""
        self._settings = settings
        self._threads = ThreadPoolExecutor(THREADS, "composio")
        self._building = threading.Lock()
        self._sdk: Composio[Any, Any] | None = None

    async def accounts(self, user: str, toolkit: str) -> list[ConnectedAccount]:
        """The user's own accounts with one toolkit, newest first."""

        def ask(sdk: Composio[Any, Any]) -> list[ConnectedAccount]:
            listed = _pages(sdk.connected_accounts.list, user_ids=[user], toolkit_slugs=[toolkit])
            # Composio filters too, and has announced that it will stop sending `user_id` back.
            own = [
                item
                for item in listed
                if item.toolkit.slug == toolkit and getattr(item, "user_id", None) in (user, None)
            ]
            return [
                ConnectedAccount(
                    item.id, "INACTIVE" if item.is_disabled else item.status, item.status_reason
                )
                for item in sorted(own, key=lambda item: item.created_at or "", reverse=True)
            ]

        return await self._run(ask)

    async def newest_auth_config(self, toolkit: str) -> str | None:
        def ask(sdk: Composio[Any, Any]) -> str | None:
            listed = _pages(sdk.client.auth_configs.list, toolkit_slug=toolkit)
            newest = max(listed, key=lambda item: item.created_at or "", default=None)
            return newest.id if newest else None

        return await self._run(ask)

    async def link(self, user: str, auth_config: str, callback_url: str | None) -> tuple[str, str]:
        """Creates an account. Returns its id, and the page on which the user signs in to it."""
        request = await self._run(
            lambda sdk: sdk.connected_accounts.link(
                user, auth_config, callback_url=callback_url, allow_multiple=True
            )
        )
        return request.id, str(request.redirect_url)

    async def delete(self, account_id: str) -> None:
        """Deletes an account, and has Composio revoke its grant at the provider."""
        await self._run(
            lambda sdk: sdk.client.connected_accounts.delete(account_id, revoke_on_delete=True)
        )

    async def tools(self, toolkit: str) -> list[Tool]:
        """Every tool of a toolkit, named by its slug."""

        def ask(sdk: Composio[Any, Any]) -> list[Tool]:
            listed = _pages(sdk.client.tools.list, toolkit_slug=toolkit, toolkit_versions="latest")
            return [
                Tool(
                    name=item.slug,
                    description=item.description or "",
                    input_schema=item.input_parameters or {},
                    read_only="readOnlyHint" in (item.tags or ()),
                )
                for item in listed
            ]

        return await self._run(ask)

    async def execute(self, user: str, account_id: str, slug: str, payload: JsonObject) -> Reply:
        def send(sdk: Composio[Any, Any]) -> Reply:
            from composio_client import APIError

            # Avoid `sdk.tools.execute`, which can upload a file that an argument names.
            try:
                response = sdk.client.without_retries.tools.execute(
                    slug,
                    arguments=payload,
                    user_id=user,
                    connected_account_id=account_id,
                    version="latest",
                    timeout=self._settings.tool_timeout,
                )
            except APIError as error:
                if _may_have_run(error):
                    raise OutcomeUnknown(self._described(error)) from None
                raise
            except ValueError:
                raise OutcomeUnknown(UNREADABLE) from None
            if not isinstance(getattr(response, "successful", None), bool):
                raise OutcomeUnknown(UNREADABLE)
            return reply_of(response.model_dump())

        return await self._run(send)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._sdk:
            self._sdk.client.close()

    async def _run(self, ask: Callable[[Composio[Any, Any]], T]) -> T:
        def run() -> T:
            sdk = self._connected_sdk()
            from composio_client import APIError

            try:
                return ask(sdk)
            except APIError as error:
                raise self._refusal(error) from None
            except (AttributeError, TypeError, ValueError):
                # The SDK doesn't check an answer's shape.
                raise Unavailable(f"{UNREADABLE} Check COMPOSIO_BASE_URL.") from None

        return await asyncio.get_running_loop().run_in_executor(self._threads, run)

    def _connected_sdk(self) -> Composio[Any, Any]:
        if not (secret := self._settings.with_secrets().composio_api_key):
            raise Unavailable("No Composio key. Set COMPOSIO_API_KEY to your project's API key.")
        key = secret.get_secret_value().strip()
        with self._building:
            from composio import Composio
            from composio.core.models.base import allow_tracking

            # The SDK keeps this switch in a context variable, so each thread must set its own.
            allow_tracking.set(False)
            if self._sdk is None or key != self._api_keys[-1]:
                self._sdk = Composio(
                    api_key=key,
                    base_url=self._settings.composio_base_url or "",
                    timeout=max(1, round(self._settings.tool_connect_timeout)),
                    allow_tracking=False,
                    dangerously_allow_auto_upload_download_files=False,
                )
                self._api_keys.append(key)
            return self._sdk

    def _refusal(self, error: APIError) -> RunwrightError:
        status, described = getattr(error, "status_code", None), self._described(error)
        if status == 401:
            return Unavailable(f"{described} Check COMPOSIO_API_KEY.")
        return NotFound(described) if status == 404 else Unavailable(described)

    def _described(self, error: APIError) -> str:
        if (status := getattr(error, "status_code", None)) is None:
            return f"No answer came from Composio: {str(error.__cause__ or error).rstrip('.')}."
        body = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
        parts = [body.get(name) for name in EXPLAINING] if isinstance(body, dict) else []
        said = " ".join(map(str, filter(None, parts))) or str(body)
        for key in self._api_keys:
            said = said.replace(key, "***")
        return f"Composio answered HTTP {status}: {said[:SHOWN_CHARACTERS].rstrip('.')}."


def reply_of(answer: JsonObject) -> Reply:
    """Reads the answer to a call, which can report a failure even with HTTP 200."""
    if answer.get("successful"):
        return Reply(answer.get("data"))
    return Reply(answer.get("data"), reason_in(answer.get("error"), answer.get("data")))


def _may_have_run(error: APIError) -> bool:
    import httpx

    if (status := getattr(error, "status_code", None)) is None:
        return not isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout)
    return bool(status == 408 or not 400 <= status < 500)


def _pages(ask: Callable[..., Any], **filters: Any) -> Iterator[Any]:
    page = ask(limit=PAGE_SIZE, **filters)
    yield from page.items
    seen = set()
    while page.next_cursor and page.next_cursor not in seen:
        seen.add(page.next_cursor)
        page = ask(limit=PAGE_SIZE, cursor=page.next_cursor, **filters)
        yield from page.items
