"""TakeBridge's names, as thin wrappers around runwright."""

from mcp_agent._client import close
from mcp_agent.mcp_agent import MCPAgent

__all__ = ["MCPAgent", "close"]
