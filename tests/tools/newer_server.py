"""A server of the newer generation, on stdio or, given a port, on HTTP."""

import os
import sys

from mcp.server.mcpserver import Context, MCPServer
from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

server = MCPServer("newer", log_level="ERROR")


@server.resource("note://{name}")
def note(name: str) -> str:
    return f'{{"for": "{name}"}}'


@server.tool()
def version(context: Context) -> str:
    return context.request_context.protocol_version


@server.tool()
async def learn(name: str, context: Context) -> str:
    server.add_tool(lambda: "learnt", name=name)
    await context.notify_tools_changed()
    return name


@server.tool()
def die() -> None:
    os._exit(3)


if os.environ.get("ASKS"):

    @server.tool()
    def book(city: str, context: Context) -> str | InputRequiredResult:
        if reply := (context.input_responses or {}).get("nights"):
            return f"{city}: {reply.action} {reply.content}"
        schema = {"type": "object", "properties": {"nights": {"type": "integer"}}}
        asked = ElicitRequestFormParams(message=f"How long in {city}?", requested_schema=schema)
        return InputRequiredResult(input_requests={"nights": ElicitRequest(params=asked)})


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
