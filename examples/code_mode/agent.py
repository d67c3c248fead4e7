"""What an agent does in code mode, played by a plain MCP client. It needs Node, and no key.

python examples/code_mode/agent.py [MCP_CONFIG]
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from mcp import Client, StdioServerParameters

HERE = Path(__file__).parent
CITIES = ["Lima", "Oslo", "Oslo", "Pune", "Pune", "Pune"]
PLAN = """
import json
from sandbox_py.servers import files, memory

file = await files.read_text_file("customers.json")
stored = await memory.create_entities([
    {"name": each["name"], "entityType": "customer", "observations": [each["city"]]}
    for each in json.loads(file["data"]["content"]) if each["city"] == "Lima"
])
return len(stored["data"]["entities"])
"""


async def act(client: Client) -> None:
    async def call(tool: str, **arguments: object) -> dict:
        result = await client.call_tool(tool, arguments)
        if result.is_error or result.structured_content.get("success") is False:
            raise SystemExit(result.content[0].text)
        return result.structured_content

    for server in ("files", "memory"):  # npx may have to download it first.
        await call("tools_search", server=server)
    for query in ("read a text file", "create entities in a knowledge graph"):
        print(f"tools_search: {query}")
        for tool in (await call("tools_search", query=query, limit=2))["tools"]:
            print(f"  {tool['signature']}")

    print("code_run stored", (await call("code_run", code=PLAN))["result"])

    notebook = await call("notebook_open", path=str(HERE / "cells.src.md"))
    for cell in notebook["cells"]:
        if cell["type"] == "code":
            ran = await call(
                "cell_execute", sessionId=notebook["session"]["sessionId"], cellId=cell["id"]
            )
            print(cell["filename"], "stored", ran["stdout"].strip())


async def main(config: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        customers = [{"name": f"Customer {n}", "city": CITIES[n % 6]} for n in range(600)]
        Path(folder, "customers.json").write_text(json.dumps(customers))
        runwright = StdioServerParameters(
            command=sys.executable,
            args=["-m", "runwright", "serve", "--home", home, "--mcp-config", str(config)],
            env={**os.environ, "EXAMPLE_FOLDER": folder},
        )
        async with Client(runwright) as client:
            await act(client)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]) if sys.argv[1:] else HERE / "mcp.json"))
