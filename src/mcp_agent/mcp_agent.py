"""Direct tool calls."""

from typing import Any, Self

from mcp_agent._client import client_for
from mcp_agent.dev import resolve_dev_user
from runwright.gate.results import ToolResult


class MCPAgent:
    def __init__(self, user_id: str | None = None) -> None:
        self.user_id = resolve_dev_user(user_id)

    @classmethod
    def current(cls, user_id: str | None = None) -> Self:
        return cls(user_id)

    def call_tool(
        self, provider: str, tool: str, payload: dict[str, Any] | None = None
    ) -> ToolResult:
        """Call an MCP server's tool, a wrapper, or a Composio slug. A failure is a result."""
        with client_for(self.user_id) as client:
            result: ToolResult = client.tools.call(provider, tool, payload)
        return result
