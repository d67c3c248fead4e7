"""GitHub's 13 MB spec as an `openapi` entry, beside FastMCP's `from_openapi`.

Calls go to a loopback server, and none to GitHub.
"""

import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.code import FASTMCP_QUIET, HARNESS, run
from benchmarks.harness.peers import node_peer, python_peer
from benchmarks.harness.rows import Row, at_most, within
from benchmarks.harness.stdio import RawClient, bare, runwright, stdio
from benchmarks.harness.timing import medians, milliseconds_since
from tests.openapi.support import RecordingService, operation, reply, spec

QUERIES = ("add labels to an issue", "list pull requests", "create a release", "rerun a workflow")
TEMPLATE = {"name": "C", "source": "*.o"}
PLAN = """
from sandbox_py.servers import github
for _ in range({}):
    last = await github.gitignore_get_template("C")
return last["data"]
"""
MIB = 2**20


def rows() -> Iterator[Row]:
    package = node_peer("octokit-openapi", "@octokit/openapi@24.0.0") / "@octokit/openapi"
    file = package / "generated" / "api.github.com.json"
    peer = [python_peer("fastmcp", "fastmcp[code-mode]==4.2.10"), HARNESS / "fastmcp_openapi.py"]
    with RecordingService() as service:
        service.replies["/gitignore/templates/C"] = reply(TEMPLATE)
        service.replies["/small"] = reply(spec({"/a": {"get": operation("issue")}}))
        with serving(f"{service.url}/small", service.url) as small:
            small.call("tools_search", query="issue")
            floor = memory(small)
        with (
            stdio([*map(str, peer), str(file), service.url], FASTMCP_QUIET) as fastmcp,
            serving(str(file), service.url) as client,
            bare() as empty,
        ):
            started = time.perf_counter()
            assert client.call("tools_search")["servers"][0]["tools"] > 1000
            ours, theirs = milliseconds_since(started), fastmcp.call("time_to_load")["result"]
            name = "load GitHub's spec"
            yield Row(name, ours, peer=theirs, peer_name="FastMCP", must=within(0.5))
            yield search(client, empty)
            for name, more, less in zip(
                ("kept", "at the peak"), memory(client), floor, strict=True
            ):
                yield Row(f"memory for that spec, {name}", more - less, "MiB", must=at_most(100))
            yield from calls(client, fastmcp)


def search(client: RawClient, floor: RawClient) -> Row:
    queries = itertools.cycle(QUERIES)
    ours, empty = medians(
        lambda: client.call("tools_search", query=next(queries))["tools"][0],
        lambda: floor.call("empty"),
    )
    return Row("one search in that spec", ours, peer=empty, peer_name="empty call", must=within(5))


def calls(client: RawClient, fastmcp: RawClient) -> Iterator[Row]:
    def call_peer(count: int) -> None:
        for _ in range(count):
            assert fastmcp.call("gitignoreget_template", name="C") == TEMPLATE

    for count, targets in ((20, {"must": within(1)}), (1, {"aim": within(1)})):
        ours, theirs = medians(
            lambda count=count: run(client, PLAN.format(count), TEMPLATE),
            lambda count=count: call_peer(count),
            rounds=20,
            pause=0.05,
        )
        name = f"a plan with {count} of its calls"
        yield Row(name, ours, peer=theirs, peer_name="FastMCP's calls", **targets)


def memory(client: RawClient) -> tuple[float, float]:
    """The server's resident memory now and at its peak, in MiB. It needs Linux."""
    status = Path(f"/proc/{client.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    return psutil.Process(client.pid).memory_info().rss / MIB, peak


@contextmanager
def serving(location: str, base_url: str) -> Iterator[RawClient]:
    with tempfile.TemporaryDirectory() as home:
        entries = {"github": {"openapi": location, "baseUrl": base_url}}
        Path(home, "mcp.json").write_text(json.dumps({"mcpServers": entries}))
        with runwright("--tool-search=keyword", home=Path(home)) as client:
            yield client
