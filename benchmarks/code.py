"""Code mode and tool search, through stdio, with the sandbox on.

Search quality needs the ToolE data of MetaTool (Yue Huang and others, MIT licence): set
BENCH_TOOLE to a folder with `tools.json` (name: description) and `queries.csv` (Query, Tool).
"""

import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from benchmarks.harness.peers import node_peer, python_peer
from benchmarks.harness.rows import Row, at_least, faster, within
from benchmarks.harness.stdio import RawClient, bare, runwright, stdio
from benchmarks.harness.timing import medians

HARNESS = Path(__file__).with_name("harness")
SERVERS_VERSION = "2026.8.31"
FASTMCP_QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off"}
SPAWNED_PLAN = "import asyncio\nasync def plan(): return 1 + 1\nprint(asyncio.run(plan()))"
FIFTY_CALLS = "for n in range(50):\n    last = await {call}\nreturn last"
QUESTION = """
import json
from sandbox_py.servers import files
orders = json.loads((await files.read_text_file("orders.json"))["data"]["content"])
return sum(order["total"] for order in orders if order["status"] == "open")
"""


def rows() -> Iterator[Row]:
    yield from plans()
    yield from characters_read()
    for method in ("keyword", "hybrid"):
        yield from search_quality(method)
        yield search_speed(method)


def plans() -> Iterator[Row]:
    everything = real_server("everything")
    peer = [python_peer("fastmcp", "fastmcp[code-mode]==4.2.10"), HARNESS / "fastmcp_server.py"]
    direct = Client(StdioServerParameters(command=everything[0], args=everything[1:]))
    with (
        serving({"all": everything}) as client,
        stdio([*map(str, peer), *everything], FASTMCP_QUIET) as fastmcp,
        bare() as floor,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(direct),
    ):
        # An agent pauses between plans. Without that, the next fork would be timed with the peer.
        ours, theirs, empty, spawned = medians(
            lambda: run(client, "return 1 + 1", 2),
            lambda: fastmcp.call("execute", code="return 1 + 1"),
            lambda: floor.call("empty"),
            lambda: subprocess.run([sys.executable, "-c", SPAWNED_PLAN], capture_output=True),
            rounds=40,
            pause=0.05,
        )
        name = "a trivial code_run"
        yield Row(name, ours, peer=spawned, peer_name="python spawned", must=faster(15))
        yield Row(name, ours, peer=theirs, peer_name="FastMCP code mode", must=within(1))
        yield Row(name, ours, peer=empty, peer_name="empty call", aim=within(4))

        [ours] = medians(lambda: run(client, "return 1 + 1", 2))
        [theirs] = medians(lambda: fastmcp.call("execute", code="return 1 + 1"))
        name = "trivial code_runs back to back"
        yield Row(name, ours, peer=theirs, peer_name="FastMCP code mode", aim=within(1))

        async def call_directly() -> None:
            for number in range(50):
                await direct.call_tool("echo", {"message": str(number)})

        our_plan = "from sandbox_py.servers import all\n" + FIFTY_CALLS + "['data']"
        their_plan = FIFTY_CALLS.format(call="call_tool('echo', {'message': str(n)})")
        assert "Echo: 49" in str(fastmcp.call("execute", code=their_plan))
        ours, theirs, floor_time = medians(
            lambda: run(client, our_plan.format(call="all.echo(str(n))"), "Echo: 49"),
            lambda: fastmcp.call("execute", code=their_plan),
            lambda: portal.call(call_directly),
            rounds=25,
            pause=0.05,
        )
        name = "a plan with 50 calls"
        yield Row(name, ours, peer=theirs, peer_name="FastMCP code mode", must=within(1))
        yield Row(name, ours, peer=floor_time, peer_name="50 direct calls", aim=within(1.5))


def characters_read() -> Iterator[Row]:
    """Each side reads its tools' definitions and one copy of each result."""
    statuses = itertools.cycle(["open", "paid", "paid", "refunded"])
    orders = [
        {
            "id": f"order-{n:05}",
            "customer": f"Customer {n % 97}",
            "email": f"customer{n % 97}@example.com",
            "placed": f"2026-{n % 12 + 1:02}-{n % 28 + 1:02}",
            "status": next(statuses),
            "total": n * 37 % 500,
        }
        for n in range(1000)
    ]
    answer = sum(order["total"] for order in orders if order["status"] == "open")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "orders.json").write_text(json.dumps(orders))
        files = real_server("filesystem", folder)
        with stdio(files) as direct, serving({"files": files}, "--toolsets=code") as client:
            theirs = definitions(direct) + read(direct, "read_text_file", path="orders.json")
            run(client, QUESTION, answer)
            ours = definitions(client) + read(client, "tools_search", query="read a text file")
            ours += read(client, "code_run", code=QUESTION)
    name = "read to answer a question over 1,000 records"
    yield Row(name, ours, "characters", theirs, "direct calls", must=within(0.05))


def search_quality(method: str) -> Iterator[Row]:
    if not (folder := os.environ.get("BENCH_TOOLE")):
        print("code: set BENCH_TOOLE to measure the quality of search", file=sys.stderr)
        return
    with Path(folder, "queries.csv").open(encoding="utf-8-sig", newline="") as file:
        cases = list(csv.DictReader(file))
    with searching(Path(folder, "tools.json"), method) as client:
        found = [client.call("tools_search", query=case["Query"], limit=5) for case in cases]
    hits = sum(
        case["Tool"] in [tool["name"] for tool in result["tools"]]
        for case, result in zip(cases, found, strict=True)
    )
    must, aim = (0.58, None) if method == "keyword" else (0.77, at_least(0.85))
    name = f"right tool in the first five, {method}"
    yield Row(name, hits / len(cases), "", must=at_least(must), aim=aim)


def search_speed(method: str) -> Row:
    verbs = [
        "create",
        "read",
        "update",
        "delete",
        "list",
        "find",
        "export",
        "share",
        "tag",
        "merge",
    ]
    things = [
        "bill",
        "ticket",
        "contact",
        "event",
        "file",
        "note",
        "order",
        "task",
        "chart",
        "user",
    ]
    tools = {
        f"{verb}_{thing}_{n}": f"{verb.title()} a {thing} in workspace {n}, and give its details."
        for verb, thing, n in itertools.product(verbs, things, range(50))
    }
    queries = itertools.cycle(f"{verb} the latest {thing}" for verb in verbs for thing in things)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tools.json")).write_text(json.dumps(tools))
        with searching(path, method) as client, bare() as floor:
            assert client.call("tools_search")["servers"][0]["tools"] == 5000
            ours, empty = medians(
                lambda: client.call("tools_search", query=next(queries))["tools"][0],
                lambda: floor.call("empty"),
            )
    name = f"one search among 5,000 tools, {method}"
    return Row(name, ours, peer=empty, peer_name="empty call", must=within(10))


def real_server(name: str, *arguments: str) -> list[str]:
    package = f"@modelcontextprotocol/server-{name}"
    modules = node_peer(f"server-{name}", f"{package}@{SERVERS_VERSION}")
    return ["node", str(modules / package / "dist" / "index.js"), *arguments]


@contextmanager
def serving(servers: dict[str, list[str]], *flags: str) -> Iterator[RawClient]:
    entries = {name: {"command": words[0], "args": words[1:]} for name, words in servers.items()}
    with tempfile.TemporaryDirectory() as home:
        Path(home, "mcp.json").write_text(json.dumps({"mcpServers": entries}))
        with runwright(*flags, home=Path(home)) as client:
            yield client


@contextmanager
def searching(tools: Path, method: str) -> Iterator[RawClient]:
    command = [sys.executable, str(HARNESS / "listing_server.py"), str(tools)]
    with serving({"listed": command}, f"--tool-search={method}") as client:
        yield client


def run(client: RawClient, code: str, expected: object) -> None:
    ran = client.call("code_run", code=code)
    assert ran["result"] == expected, ran


def definitions(client: RawClient) -> int:
    shown = ("name", "description", "inputSchema")
    tools = [{key: tool[key] for key in shown} for tool in client.request("tools/list")["tools"]]
    return len(json.dumps(tools, separators=(",", ":")))


def read(client: RawClient, tool: str, **arguments: str) -> int:
    return len(client.request("tools/call", name=tool, arguments=arguments)["content"][0]["text"])
