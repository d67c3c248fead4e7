"""Finding a user's tools."""

from typing import Any

from mcp_agent._client import client_for
from mcp_agent.toolbox.builder import ToolboxBuilder, describe
from runwright import NotFound
from runwright.gate.results import SignInRequired
from runwright.tools.results import Detail

__all__ = ["ToolboxBuilder", "search_tools"]


def search_tools(
    query: str | None = None,
    *,
    provider: str | None = None,
    detail_level: Detail = "summary",
    limit: int = 20,
    user_id: str,
) -> list[dict[str, Any]]:
    """The user's tools that fit best. A provider that the user lacks has none."""
    with client_for(user_id) as client:
        try:
            found = client.tools.search(query, server=provider, limit=limit, detail=detail_level)
        except (NotFound, SignInRequired):
            return []
    return [describe(tool) for tool in found]
