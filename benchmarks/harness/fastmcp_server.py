"""FastMCP's code mode, in front of the stdio server whose command is given.

Its one tool forwards over a connection that stays open, which spares it a proxy's overhead.
"""

import sys
from contextlib import asynccontextmanager

from fastmcp import FastMCP
from fastmcp.experimental.transforms.code_mode import CodeMode
from mcp import Client, StdioServerParameters

upstream = Client(StdioServerParameters(command=sys.argv[1], args=sys.argv[2:]))


@asynccontextmanager
async def connected(_server):
    async with upstream:
        yield


server = FastMCP("peer", lifespan=connected, transforms=[CodeMode()])


@server.tool
async def echo(message: str) -> str:
    return (await upstream.call_tool("echo", {"message": message})).content[0].text


server.run(show_banner=False, log_level="ERROR")
