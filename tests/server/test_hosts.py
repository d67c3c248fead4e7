"""What the programs that host a model are told, and what they can pass on to it."""

import json
import shutil
import subprocess
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp_types import Implementation

from tests.support.server import (
    GENERATIONS,
    PATIENCE_SECONDS,
    RUNWRIGHT,
    environment,
    serve,
    serve_http,
)
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio

PLOT = "from IPython.display import Image\nImage(b'\\x89PNG\\r\\n\\x1a\\n', format='png')"
CODEX = Implementation(name="codex-mcp-client", version="1")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    home = tmp_path_factory.mktemp("hosts")
    write_config(home, everyones=puppet(), secret=puppet() | {"users": ["bob"]})
    with serve_http(home) as server:
        yield server


async def run_cell(client, content):
    made = await client.call_tool("notebook_create", {"title": "T", "language": "python"})
    session_id = json.loads(made.content[0].text)["session"]["sessionId"]
    cell = {"sessionId": session_id, "type": "code", "content": content, "run": True}
    return await client.call_tool("cell_create", cell)


async def assert_plain_results(client):
    assert not any(tool.output_schema for tool in (await client.list_tools()).tools)
    result = await run_cell(client, PLOT)
    assert result.structured_content is None
    assert [block.type for block in result.content] == ["text", "image"]
    assert json.loads(result.content[0].text)["success"]


async def test_a_plot_reaches_codex_on_stdio(home):
    command, *arguments = [*RUNWRIGHT, "serve"]
    server = StdioServerParameters(command=command, args=arguments, env=environment(home))
    async with Client(server, mode="legacy", client_info=CODEX) as client:
        await assert_plain_results(client)


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_a_plot_reaches_codex_over_http(shared, generation):
    headers = {"Authorization": f"Bearer {await shared.token('ada')}"}
    async with httpx2.AsyncClient(headers=headers, timeout=90) as http:
        transport = streamable_http_client(f"{shared.url}/mcp", http_client=http)
        async with Client(transport, mode=generation, client_info=CODEX) as client:
            await assert_plain_results(client)


async def test_the_instructions_say_what_code_has(home, tmp_path):
    (data := tmp_path / "data").mkdir(), (out := tmp_path / "out").mkdir()
    write_config(
        home, shop=puppet() | {"env": {"KEY": "hunter2"}}, bobs=puppet() | {"users": "bob"}
    )
    flags = ["--mount", f"{data},{out}:rw", "--read-only", "--cell-timeout", "7"]
    flags += ["--disk-limit", "3GiB"]
    async with serve(home, *flags, plan_packages="numpy", structured_results="off") as session:
        told = session.client.instructions
        assert not any(tool.output_schema for tool in (await session.client.list_tools()).tools)
    for fact in (f"{data} (read-only)", f"{out} (writable)", "no network", "after 7 s", "numpy"):
        assert fact in told
    assert "packages may take 3.0GiB" in told
    assert "servers: shop." in told and "runwright/servers" in told and "tools that read" in told
    assert "runs the imported cell again" in told
    assert "hunter2" not in told and "bobs" not in told


async def test_a_shared_server_names_only_what_every_user_has(shared):
    async with shared.connect("ada") as session:
        assert "servers: everyones." in session.client.instructions
        assert "none of the user's folders" in session.client.instructions


async def test_one_limit_holds_for_a_whole_result(shared):
    noisy = (
        "import sys\nprint('first' + '\"\\n' * 50_000 + 'last')\n"
        "print('short', file=sys.stderr)\ndisplay('d' * 50_000)\n'v' * 50_000"
    )
    async with shared.connect("ada") as session:
        result = await run_cell(session.client, noisy)
        ran = result.structured_content
        assert 32_000 < len(result.content[0].text) < 40_000
        assert json.loads(result.content[0].text) == ran
        assert ran["stdout"].startswith("first") and ran["stdout"].endswith("last\n")
        assert (ran["stderr"], ran["truncated"], ran["cell"]["content"]) == ("short\n", True, noisy)

        long_source = f"print('x' * 15_000)  # {'y' * 100_000}"
        ran = (await run_cell(session.client, long_source)).structured_content
        assert (len(ran["stdout"]), ran["cell"]["content"]) == (15_001, long_source)

        code = "print('\\t' * 50_000 + '.')\nreturn '\"' * 50_000"
        plan = await session.client.call_tool("code_run", {"code": code})
        assert plan.structured_content["success"] and len(plan.content[0].text) < 40_000


def test_the_health_check_tells_of_a_full_disk(home):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    home.mkdir()
    script = 'mount -t tmpfs -o size=8m none "$RUNWRIGHT_HOME" && exec "$@"'
    program = ["unshare", "--mount", "sh", "-c", script, "sh", *RUNWRIGHT]
    with serve_http(home, program=program) as server:
        ballast = Path(f"/proc/{server.process.pid}/root{home}/ballast")
        with pytest.raises(OSError, match="No space"):
            ballast.write_bytes(bytes(8 * 2**20))
        health = httpx2.get(f"{server.url}/healthz", timeout=PATIENCE_SECONDS)
        assert (health.status_code, health.json()) == (503, {"status": "disk full"})
        ballast.unlink()
        assert httpx2.get(f"{server.url}/healthz", timeout=PATIENCE_SECONDS).status_code == 200
