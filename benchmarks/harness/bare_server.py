"""The floor: the SDK's server, with one tool that does nothing. Given a port, it serves HTTP."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("bare", log_level="WARNING")


@server.tool()
async def empty() -> dict[str, bool]:
    return {"success": True}


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
