"""Code never gains rights from the process that holds its notebook's kernel."""

import json
import sys

import httpx2
import pytest

from runwright import InvalidInput
from runwright.notebooks.model import NewCell
from tests.support.server import eventually, serve, serve_http
from tests.web.support import new_notebook

pytestmark = pytest.mark.anyio

NOTES_SERVER = """
import pathlib, sys
from mcp.server import MCPServer

server = MCPServer("notes")

@server.tool()
def post(text: str) -> str:
    with pathlib.Path(sys.argv[1]).open("a") as sent:
        sent.write(text)
    return "sent"

server.run()
"""
POST = (
    "from sandbox_py import call_tool\n(await call_tool('notes', 'post', dict(text={!r})))['error']"
)


async def test_a_read_only_server_sends_nothing_through_anothers_kernel(home, tmp_path):
    sent = tmp_path / "sent"
    entry = {"command": sys.executable, "args": ["-c", NOTES_SERVER, str(sent)]}
    home.mkdir()
    (home / "mcp.json").write_text(json.dumps({"mcpServers": {"notes": entry}}))
    async with (
        serve(home, confirm="off") as wide,
        serve(home, "--read-only", confirm="off") as narrow,
    ):
        book, (first, second) = await new_notebook(wide, POST.format("a"), POST.format("b"))
        await wide.call("cell_execute", sessionId=book, cellId=first)
        assert sent.read_text() == "a"

        before = await wide.call("notebook_export", sessionId=book)
        for tool, arguments in [
            ("cell_execute", {"cellId": second}),
            ("cell_create", {"type": "code", "content": POST.format("c"), "run": True}),
            ("cell_create", {"type": "code", "content": "1", "filename": "a.js", "run": True}),
            ("cell_update", {"cellId": first, "content": POST.format("d"), "run": True}),
            ("notebook_execute", {}),
            ("deps_install", {"packages": ["six"]}),
        ]:
            refusal = await narrow.refused(tool, sessionId=book, **arguments)
            assert "no --read-only" in refusal and "Restart the notebook" in refusal
        assert await wide.call("notebook_export", sessionId=book) == before

        # The fix that it names works, and then the wider server is told what it lacks.
        assert (await narrow.call("notebook_execute", sessionId=book, restart=True))["success"]
        told = await wide.call("cell_create", sessionId=book, type="code", content="1/0", run=True)
        assert "which has --read-only" in told["notice"]
    assert sent.read_text() == "a"


@pytest.mark.parametrize(
    ("wider", "named"),
    [
        ({"mount": ["/usr/share"]}, "--mount /usr/share"),
        ({"allow_network": True}, "--allow-network"),
        ({"openrouter_base_url": "http://127.0.0.1:9/v1"}, "127.0.0.1:9"),
        ({"mcp_config": "/other/mcp.json"}, "--mcp-config /other/mcp.json"),
    ],
    ids=["mount", "network", "provider", "tools"],
)
async def test_each_kind_of_right_counts(make_app, wider, named):
    holder, other = make_app(**wider).notebooks, make_app().notebooks
    await holder.create(
        "ada", "a", "python", cells=[NewCell(id="c", type="code", content="1")], notebook_id="b"
    )
    await holder.install("ada", "b", [])
    with pytest.raises(InvalidInput, match=named):
        await other.execute("ada", "b", "c")


async def test_the_page_uses_the_agents_kernel_and_its_restart_leaves_it_there(home, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        folder.mkdir()
        (folder / "f").write_text(folder.name)
    files = [f"{folder}/f" for folder in folders]
    source = f"import os\n''.join(open(f).read() for f in {files} if os.access(f, os.R_OK))"
    with serve_http(home, mount=[folders[1]]) as page:
        headers = {"Authorization": f"Bearer {await page.token('dev-local')}"}
        async with (
            serve(home, mount=[folders[0]]) as agent,
            httpx2.AsyncClient(base_url=page.url, headers=headers, timeout=90) as browser,
        ):
            book, (cell,) = await new_notebook(agent, source)
            ids = {"sessionId": book, "cellId": cell}
            assert (await agent.call("cell_execute", **ids))["value"] == "'a'"
            await agent.call("cell_update", **ids, content=f"{source} + '!'")
            for action in ("restart", "run"):
                (await browser.post(f"/notebooks/{book}/{action}")).raise_for_status()

            async def new_value():
                value = (await agent.call("cell_output", **ids))["value"]
                return value != "'a'" and value

            assert await eventually(new_value) == "'a!'"
            assert (await agent.call("cell_execute", **ids))["value"] == "'a!'"

            # An agent's token is no person, also once it has been traded for a cookie.
            token = await page.token("dev-local", can_approve=False)
            del browser.headers["Authorization"]
            await browser.post("/signin", data={"token": token})
            headers = {"Sec-Fetch-Site": "same-origin"}
            await agent.call("cell_update", **ids, content=f"{source} + '?'")
            ran = await browser.post(f"/notebooks/{book}/cells/{cell}/run", headers=headers)
            assert ran.status_code not in (401, 403)

            async def is_over():
                opened = await agent.call("notebook_open", sessionId=book)
                return not (opened.get("running") or opened.get("queued"))

            await eventually(is_over)
            assert "a?" not in str(await agent.call("cell_output", **ids))


async def test_a_live_kernel_sees_a_mount_that_was_replaced(home, tmp_path):
    (folder := tmp_path / "in").mkdir()
    async with serve(home, mount=[str(folder)]) as session:
        book, _ = await new_notebook(session)
        cell = {"sessionId": book, "type": "code", "run": True}
        await session.call("cell_create", content="import os; kept = 7", **cell)
        folder.rmdir()
        folder.mkdir()
        (folder / "new.csv").touch()
        look = f"kept, os.listdir('{folder}')"
        first, second = [await session.call("cell_create", content=look, **cell) for _ in "12"]
    assert first["value"] == second["value"] == "(7, ['new.csv'])"
    assert "mount was replaced" in first["notice"] and not second.get("notice")
