"""Servers and configs as they are, not as the specification has them."""

import json

import pytest

from tests.support.server import eventually
from tests.tools.support import NEWER_SERVER, entry, puppet, real, write_config

pytestmark = pytest.mark.anyio

CHOICE = {
    "anyOf": [
        {"properties": {"id": {"type": "integer"}}, "required": ["id"]},
        {"required": ["url"]},
    ]
}
ODD_TOOLS = [
    {"name": "empty", "inputSchema": {}},
    {"name": "missing"},
    {"name": "null", "inputSchema": None, "description": 5, "annotations": "none", "icons": 1},
    {"name": "choice", "inputSchema": CHOICE},
    {"name": "loose", "inputSchema": {"properties": {"a": True}, "required": True, "$schema": 7}},
    {"name": "listing", "inputSchema": {"type": "array"}, "outputSchema": {"type": "array"}},
]


def text(value):
    return {"type": "text", "text": value}


async def test_an_odd_tool_costs_only_itself(toolbox):
    box = toolbox({"p": puppet(tools=["echo"], raw_tools=[{"title": "nameless"}, 3, *ODD_TOOLS])})
    tools = {tool.name: tool for tool in (await box.list_tools()).tools}
    assert list(tools) == ["echo", *(tool["name"] for tool in ODD_TOOLS)]
    for name in tools:
        assert (await box.call("p", name, {"id": 1}))["data"]["arguments"] == {"id": 1}
    assert tools["choice"].signature == "p.choice(id: int = None, **more)"
    assert (await box.call("p", "choice", {}))["outcome"] == "refused"


async def test_an_odd_block_or_field_costs_only_itself(toolbox):
    box = toolbox({"p": puppet(tools=["raw"])})
    video, ranked = {"type": "video", "url": "v"}, text("hi") | {"annotations": {"priority": 9}}
    for result, data, content in [
        ({"content": [video, ranked, None], "isError": None, "_meta": 1}, "hi", [video]),
        (
            {"content": [{"type": "image", "data": "AA=="}]},
            None,
            [{"type": "image", "data": "AA=="}],
        ),
        ({"content": "plain"}, "plain", []),
        ({"structuredContent": [1]}, [1], []),
    ]:
        answer = await box.call("p", "raw", {"result": result})
        assert (answer["outcome"], answer["data"], answer["content"]) == ("ok", data, content)
        assert "parts" not in answer


async def test_several_blocks_of_text_are_also_a_list(toolbox):
    box = toolbox({"p": puppet(tools=["raw"])})
    blocks = [text('{"id": 1}'), text('{"id": 2}'), text("done")]
    answer = await box.call("p", "raw", {"result": {"content": blocks}})
    assert answer["data"] == '{"id": 1}\n{"id": 2}\ndone'
    assert answer["parts"] == [{"id": 1}, {"id": 2}, "done"]


async def test_an_answer_that_cannot_be_read_is_an_error_at_once(toolbox):
    box = toolbox({"p": puppet(tools=["deep", "raw"])}, tool_timeout=3600)
    for depth, order in [(250, 1), (250, -1), (100_000, 1)]:
        answer = await box.call("p", "deep", {"depth": depth, "order": order})
        assert answer["outcome"] == "unknown" and "nested too deeply" in answer["error"]
    assert "not valid MCP" in (await box.call("p", "raw", {"result": [1]}))["error"]
    assert (await box.call("p", "deep", {"depth": 100, "order": 1}))["successful"]


async def test_only_a_broken_answer_with_no_readable_id_ends_the_connection(toolbox):
    box = toolbox({"p": puppet(tools=["line", "raw", "pid"])}, tool_timeout=3600)
    first = (await box.call("p", "pid", {}))["data"]
    for noise in ['sent {"jsonrpc": "2.0", "result": {}, "id": 3}', '{"error": "a log"}', "[1]"]:
        assert (await box.call("p", "line", {"text": noise}))["data"] == "the answer"
    assert (await box.call("p", "raw", {"result": [1]}))["outcome"] == "unknown"
    assert (await box.call("p", "pid", {}))["data"] == first
    cut = await box.call("p", "line", {"text": '{"jsonrpc": "2.0", "result": {"content": ['})
    assert cut["outcome"] == "unknown" and "not valid MCP" in cut["error"]
    assert (await box.call("p", "pid", {}))["data"] not in (first, None)


async def test_code_reads_resources_prompts_and_instructions(make_app, home):
    write_config(home, all=real("everything", "stdio"))
    app = make_app(tool_search="keyword", read_only=True)
    code = """
from sandbox_py.servers import all as server
links = (await server.get_resource_links(count=2))["content"]
linked = [await server.resources_read(link["uri"]) for link in links]
return {
    "kinds": sorted([each["data"] is not None, len(each["content"])] for each in linked),
    "listed": (await server.resources_list())["data"]["resources"][0]["uri"],
    "templates": len((await server.resources_templates())["data"]["resourceTemplates"]),
    "prompts": [each["name"] for each in (await server.prompts_list())["data"]["prompts"]],
    "prompt": (await server.prompts_get("args-prompt", {"city": "Oslo"}))["data"],
    "missing": (await server.resources_read("demo://nothing"))["outcome"],
    "instructions": (await server.server_instructions())["data"],
}
"""
    ran = await app.sandbox.run_plan(code, broker=app.broker("ada"))
    assert ran.success, ran.error
    got = ran.result
    assert got["kinds"] == [[False, 1], [True, 0]] and got["missing"] == "failed"
    assert got["listed"].startswith("demo://") and got["templates"] > 0
    assert (
        "args-prompt" in got["prompts"]
        and "Oslo" in got["prompt"]["messages"][0]["content"]["text"]
    )

    box = make_app(tool_search="keyword").tools.for_user("ada")
    one, some = await box.search(server="all"), await box.search("read a resource by its uri")
    assert one.instructions == {"all": got["instructions"]}
    assert "all.resources_read(uri: str)" in one.servers[0].extras
    assert "resources_read" in [tool.name for tool in some.tools]
    assert some.instructions == {"all": f"{got['instructions'][:500]}…"}
    assert "resources_read" not in [tool.name for tool in (await box.list_tools()).tools]


async def test_resources_of_the_newer_generation_follow_policy(toolbox):
    box = toolbox({"new": entry(NEWER_SERVER, denyTools=["prompts_*"])})
    assert (await box.call("new", "resources_read", {"uri": "note://ada"}))["data"] == {
        "for": "ada"
    }
    assert (await box.call("new", "resources_list", {}))["data"] == {"resources": []}
    assert (await box.call("new", "prompts_list", {}))["error_code"] == "not_found"


async def test_a_server_without_folders_gets_the_workspace_but_never_the_home(
    toolbox, home, tmp_path
):
    project, given = tmp_path / "my project", tmp_path / "given"
    (project / "docs").mkdir(parents=True)
    given.mkdir()
    servers = {
        "bare": real("filesystem"),
        "given": real("filesystem", given),
        "named": real("filesystem", given, roots=["docs"]),
    }
    write_config(project / ".vscode", **servers)
    box = toolbox(mcp_config=project / ".vscode" / "mcp.json")

    async def folders(box, server):
        answer = await box.call(server, "list_allowed_directories", {})
        return answer["data"] and answer["data"]["content"].splitlines()[1:]

    for server, folder in [("bare", project), ("named", project / "docs"), ("given", given)]:

        async def has_it(server=server, folder=folder):
            return await folders(box, server) == [str(folder)]

        await eventually(has_it)
    assert not await folders(toolbox({"bare": real("filesystem")}), "bare")


async def test_a_plugins_config_works_from_any_folder(toolbox, tmp_path):
    plugin = tmp_path / "plugin"
    plugin.mkdir()
    command, flags, script, options = puppet()["command"], *puppet()["args"]
    (plugin / "server.py").symlink_to(script)
    config = {
        "$schema": "ignored",
        "relative": {"command": command, "args": [flags, "./server.py", options]},
        "rooted": {"command": command, "args": [flags, "${CLAUDE_PLUGIN_ROOT}/server.py", options]},
    }
    (plugin / ".mcp.json").write_text(json.dumps(config))
    box = toolbox(mcp_config=plugin / ".mcp.json")
    assert (await box.call("relative", "pid", {}))["data"][1] == str(plugin)
    assert [(each.name, each.state) for each in await box.servers(fresh=True)] == [
        ("relative", "ready"),
        ("rooted", "ready"),
    ]


async def test_the_operator_names_the_reads(toolbox):
    tools = ["get-a", "list_b", "drop"]
    servers = {"p": puppet(tools=tools) | {"readOnlyTools": ["get-*"]}, "q": puppet(tools=tools)}
    box = toolbox(servers, read_only=True, read_only_tools="Q.list_*")
    found = (await box.list_tools(fresh=True)).tools
    assert [(each.server, each.name, each.read_only) for each in found] == [
        ("p", "get-a", True),
        ("q", "list_b", True),
    ]
    assert (await box.call("p", "get_a", {}))["successful"]
    assert (await box.call("p", "list_b", {}))["outcome"] == "refused"
