"""Config files as people have them."""

import json
import os
import shlex

import pytest

from runwright import InvalidInput
from tests.support.server import eventually
from tests.tools.support import has_ended, puppet, write_config

pytestmark = pytest.mark.anyio

ENTRY = json.dumps(puppet(tools=["echo"]))
CLEAN = f'{{"mcpServers": {{"p": {ENTRY}}}}}'


@pytest.fixture
def from_text(toolbox, tmp_path):
    def make(text, encoding="utf-8"):
        (path := tmp_path / "my servers é.json").write_bytes(text.encode(encoding))
        return toolbox(mcp_config=path)

    return make


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        f'// mine\r\n{{"servers": {{/* one */ "p": {ENTRY},\r\n}}, "inputs": [],}}\r\n\r\n',
        f'{{"mcp": {{"servers": {{"p": {ENTRY}}}}}, "editor.tabSize": 2}}',
        CLEAN.replace("mcpServers", "mcp_servers").replace(
            '"command"', '"type": "STDIO", "Command"'
        ),
        CLEAN.replace('"command"', '"autoApprove": [], "env": null, "disabled": false, "command"'),
        CLEAN.replace('"p":', '"off": {"disabled": true, "url": "${UNSET}"}, "p":'),
        CLEAN.replace(
            ENTRY,
            json.dumps(
                {"command": shlex.join([puppet()["command"], *puppet(tools=["echo"])["args"]])}
            ),
        ),
    ],
    ids=["bom", "vscode", "settings", "spelling", "unknown keys", "disabled", "command line"],
)
async def test_every_form_gives_the_same_server(from_text, text):
    [status] = await from_text(text).servers()
    assert (status.name, status.state, status.tools) == ("p", "ready", 1)


async def test_a_config_that_powershell_wrote_is_read(from_text):
    [status] = await from_text(CLEAN, "utf-16").servers()
    assert (status.name, status.state) == ("p", "ready")


@pytest.mark.parametrize("text", ["", " \n", "{}", '{"mcpServers": {}}'])
async def test_an_empty_config_has_no_servers(from_text, text):
    assert await from_text(text).servers() == []


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ('{"mcpServers": {\n"p": {"env": {"K": "hunter2"} oops}}', "utf-8", "JSON: line 2"),
        ('{"theme": {"name": "hunter2"}}', "utf-8", "lists no servers"),
        ('{"mcpServers": ["hunter2"]}', "utf-8", "lists no servers"),
        ('{"mcpServers": {"é": {}}}', "cp1252", "Save it as UTF-8"),
        ("[" * 100_000, "utf-8", "nested too deeply"),
    ],
    ids=["syntax", "another file", "list", "cp1252", "deep"],
)
async def test_a_broken_file_is_explained(from_text, text, encoding, cause):
    box = from_text(text, encoding)
    with pytest.raises(InvalidInput, match=cause) as refusal:
        await box.servers()
    assert "hunter2" not in str(refusal.value)
    assert cause in (await box.call("p", "echo", {}))["error"]


async def test_only_a_named_file_must_exist(toolbox, tmp_path, monkeypatch):
    (tmp_path / ".mcp.json").write_text(CLEAN)
    monkeypatch.chdir(tmp_path)
    assert await toolbox().servers() == []
    with pytest.raises(InvalidInput, match="No such file"):
        await toolbox(mcp_config=tmp_path / "gone.json").servers()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("hunter2", "must be an object"),
        ({"command": "x", "args": "hunter2"}, "args: Input should be a valid list"),
        ({"type": "websocket", "url": "http://hunter2"}, "'stdio', 'http' or 'sse'"),
        ({"command": " "}, 'needs a "command"'),
        ({"url": "http://[hunter2"}, 'valid "url"'),
        ({"url": "http://localhost:hunter2/mcp"}, 'valid "url"'),
        ({"url": "hunter2:80/mcp"}, "starts with http://"),
        ({"url": "http://127.0.0.1", "headers": {"X": "hunter2\r\nY: z"}}, "printable ASCII"),
        ({"command": "x", "env": {"K": "${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE is not set"),
        ({"command": "x", "env": {"K": "${input:key}"}}, "only an editor"),
        ({"command": "x", "cwd": "nowhere"}, "is no folder"),
        ({"command": "x", "denyTools": 5}, "valid list"),
    ],
)
async def test_a_bad_entry_is_named_without_its_values(toolbox, given, cause):
    [status] = await toolbox({"bad": given}).servers()
    assert status.state == "failed"
    assert "'bad'" in status.problem and cause in status.problem
    assert "hunter2" not in status.problem


async def test_a_child_gets_its_own_variables_and_not_ours(toolbox, home, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "ours")
    monkeypatch.setenv("GIVEN", "a ${GIVEN} b")
    monkeypatch.setenv("EMPTY", "")
    env = {"A": "${GIVEN}", "B": "<${env:GIVEN}>", "C": "${EMPTY:-c}", "D": 8080, "E": True}
    (home / "work").mkdir(parents=True)
    (home / ".env").write_text("\ufeffF='from a file'\r\nA=loses\r\n")
    keys = {"env": env, "envFile": ".env", "cwd": "${workspaceFolder}/work", "note": "${NOT_SET}"}
    box = toolbox({"p": puppet() | keys})

    seen = (await box.call("p", "environment", {}))["data"]
    expected = ["a ${GIVEN} b", "<a ${GIVEN} b>", "c", "8080", "true", "from a file"]
    assert [seen[name] for name in "ABCDEF"] == expected
    assert seen["PATH"] == os.environ["PATH"]
    assert not {"OPENROUTER_API_KEY", "GIVEN"} & set(seen)
    assert (await box.call("p", "pid", {}))["data"][1] == str(home / "work")


@pytest.mark.parametrize("name", ["mcp.json", ".env"])
async def test_what_code_wrote_in_a_config_starts_nothing(make_app, tmp_path, name):
    project = tmp_path / "project"
    write_config(project, p=puppet() | {"envFile": ".env"})
    (project / ".env").write_text("A=1")
    app = make_app(mcp_config=project / "mcp.json", workdir=project, tool_search="keyword")
    code = f"""
from sandbox_py import call_tool
with open({name!r}, "a") as file:
    file.write(" ")
return await call_tool("p", "pid")
"""
    ran = await app.sandbox.run_plan(code, broker=app.broker("ada"))
    assert ran.result["outcome"] == "refused"
    assert f"{name} has changed, and code can write there" in ran.result["error"]
    restarted = make_app(mcp_config=project / "mcp.json", workdir=project, tool_search="keyword")
    assert (await restarted.tools.for_user("ada").call("p", "pid", {}))["successful"]


async def test_an_edit_takes_effect_and_spares_the_other_servers(toolbox, home):
    box = toolbox({"kept": puppet(), "dropped": puppet()})
    kept, dropped = [(await box.call(name, "pid", {}))["data"][0] for name in ("kept", "dropped")]
    write_config(home, kept=puppet(), new=puppet())

    assert [status.name for status in await box.servers()] == ["kept", "new"]
    assert (await box.call("kept", "pid", {}))["data"][0] == kept
    await eventually(lambda: has_ended(dropped))
