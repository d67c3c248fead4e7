"""The MCP server: toolsets, served on stdio or HTTP."""
