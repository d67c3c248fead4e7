"""Lists the tools in a JSON file of names and descriptions."""

import json
import sys
from pathlib import Path

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp_types import ListToolsResult, Tool


async def list_tools(_context, _params):
    described = json.loads(Path(sys.argv[1]).read_bytes()).items()
    schema = {"type": "object"}
    return ListToolsResult(
        tools=[Tool(name=name, description=text, input_schema=schema) for name, text in described]
    )


async def main():
    server = Server("listing", on_list_tools=list_tools)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


anyio.run(main)
