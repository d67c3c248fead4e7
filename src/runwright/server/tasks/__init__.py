"""MCP tasks: tool calls whose results are fetched later, from any server."""
