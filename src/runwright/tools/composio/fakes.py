"""MCP_FAKE_CLIENT_FACTORY: clients of the user's own take Composio's place, for their tests."""

import asyncio
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from runwright.errors import InvalidInput
from runwright.gate.results import Reply
from runwright.json_values import JsonObject
from runwright.tools.composio.gateway import reply_of


def fake_clients(factory: str, user: str) -> dict[str, Any]:
    try:
        clients = pkgutil.resolve_name(factory)(user)
    except Exception as error:
        raise InvalidInput(
            f"MCP_FAKE_CLIENT_FACTORY={factory} failed with {type(error).__name__}: {error}. "
            "It must name a function of a user id, in a module that Python can import."
        ) from None
    if not isinstance(clients, Mapping):
        raise InvalidInput(f"MCP_FAKE_CLIENT_FACTORY={factory} must return {{provider: client}}.")
    return dict(clients)


async def call_fake(client: Any, slug: str, payload: JsonObject) -> Reply:
    try:
        if inspect.iscoroutinefunction(getattr(client, "acall", None)):
            answer = await client.acall(slug, payload)
        else:
            answer = await asyncio.to_thread(client.call, slug, payload)
        return reply_of(to_jsonable_python(answer))
    except Exception as error:
        return Reply(error=f"The fake client failed with {type(error).__name__}: {error}")
