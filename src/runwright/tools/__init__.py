"""The user's tools: other MCP servers and Composio, with search, policy and generated modules."""
