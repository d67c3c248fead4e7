"""The list of servers: `mcp.json` and its entries."""
