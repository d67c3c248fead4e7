"""Work that goes on: background calls, MCP tasks, cells, and requests to other processes."""
