"""Policy, users, argument checks and the record of calls."""

import asyncio

import pytest

from runwright import NotFound
from tests.support.server import eventually
from tests.tools.support import journaled, puppet, write_config

pytestmark = pytest.mark.anyio

READ_ONLY = {"annotations": {"readOnlyHint": True}}
FILE_TOOLS = [{"name": "read-file", **READ_ONLY}, "write-file", {"name": "list-files", **READ_ONLY}]
SEND = {
    "name": "send-email",
    "inputSchema": {
        "type": "object",
        "properties": {
            "from": {"type": "string"},
            "copies": {"type": "integer", "minimum": 1},
            "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}},
        },
        "required": ["from"],
        "additionalProperties": False,
        "$defs": {"tag": {"enum": ["a", "b"]}},
    },
}


@pytest.mark.parametrize(
    ("keys", "settings", "offered"),
    [
        ({"allowTools": ["read-*", "WRITE_FILE"]}, {}, {"read-file", "write-file"}),
        ({"allowTools": []}, {}, set()),
        ({"allowTools": ["*"], "deny_tools": "write*, list*"}, {}, {"read-file"}),
        ({}, {"read_only": True}, {"read-file", "list-files"}),
        ({}, {"deny_tools": "p.*-file"}, {"list-files"}),
        ({"denyTools": ["read-file"]}, {"allow_tools": "*-file"}, {"write-file"}),
    ],
)
async def test_a_denied_tool_is_neither_found_nor_callable(
    toolbox, journal, keys, settings, offered
):
    box = toolbox({"p": puppet(tools=FILE_TOOLS, journal=journal) | keys}, **settings)

    found = (await box.search("file")).tools
    assert {tool.name for tool in found} == offered
    assert {tool.name for tool in found if tool.read_only} == offered - {"write-file"}
    module = (await box.modules())["p"]
    for name in ("read-file", "write-file", "list-files"):
        assert (name in module) == (name in offered)
        for spelling in (name, name.replace("-", "_")):
            result = await box.call("p", spelling, {})
            assert result["outcome"] == ("ok" if name in offered else "refused")
    assert {event["params"]["name"] for event in journaled(journal, "tools/call")} == offered


async def test_users_have_their_own_connections_and_entries(make_app, home):
    write_config(home, shared=puppet(), private=puppet() | {"users": [" Ada "]})
    tools = make_app().tools
    ada, bo = tools.for_user("ada"), tools.for_user("bo")

    pids = {(await box.call("shared", "pid", {}))["data"][0] for box in (ada, bo, ada)}
    assert len(pids) == 2
    assert (await ada.call("private", "echo", {}))["successful"]
    assert await bo.module_names() == ["shared"]
    hidden, unknown = [(await bo.call(name, "echo", {}))["error"] for name in ("private", "qqq")]
    assert hidden == unknown.replace("qqq", "private")
    with pytest.raises(NotFound):
        await tools.login("bo", "private")
    assert [call.tool for call in await bo.calls()] == ["echo", "echo", "pid"]


async def test_arguments_are_checked_before_they_go_out(toolbox, journal):
    box = toolbox({"my-mail": puppet(tools=[SEND], journal=journal)})
    signature = (
        "my_mail.send_email(from_: str, copies: int = None, tags: list[Literal['a', 'b']] = None)"
    )
    for arguments, cause in [
        ({}, "'from' is a required property"),
        ({"from": 1}, "from: 1 is not of type 'string'"),
        ({"from": "x", "copies": "many" * 10_000}, "copies: 'manymany"),
        ({"from": "x", "tags": ["a", "c"]}, "tags[1]: 'c' is not one of"),
        ({"from": "x", "copy": 1}, "'copy' was unexpected"),
    ]:
        result = await box.call("my-mail", "send-email", arguments)
        assert (result["outcome"], result["error_code"]) == ("refused", "invalid_input")
        assert cause in result["error"] and result["error"].endswith(signature)
        assert len(result["error"]) < 500
    for arguments in (
        [1],
        {"from": "\ud800"},
        {"from": object()},
        {"from": "x", "n": [float("nan")]},
    ):
        assert (await box.call("my-mail", "send-email", arguments))["outcome"] == "refused"
    assert "Did you mean 'send-email'?" in (await box.call("my_mail", "send-mail", {}))["error"]
    assert not journaled(journal, "tools/call")


async def test_json_in_a_string_is_read_only_where_text_does_not_fit(toolbox):
    box = toolbox({"p": puppet(tools=[SEND])})
    result = await box.call("p", "send-email", {"from": "[1]", "copies": "2", "tags": None})
    assert result["data"]["arguments"] == {"from": "[1]", "copies": 2}


@pytest.mark.parametrize(
    "field",
    [{"type": "text"}, {"$ref": "#/nowhere"}, {"$ref": "#/properties/a"}, {"pattern": "(a+)+$"}],
)
async def test_a_schema_that_can_not_be_checked_is_left_to_its_server(toolbox, field):
    tool = {"name": "t", "inputSchema": {"type": "object", "properties": {"a": field}}}
    result = await toolbox({"p": puppet(tools=[tool])}).call("p", "t", {"a": "a" * 50 + "!"})
    assert result["successful"]


async def test_each_call_is_recorded(toolbox, database_url, journal):
    box = toolbox({"p": puppet(journal=journal)}, database_url=database_url)
    other_process = toolbox(database_url=database_url)
    for tool in ("echo", "fail", "no\0such", "die"):
        await box.call("p", tool, {})
    slow = asyncio.create_task(box.call("p", "sleep", {"seconds": 600}))

    async def shows_all():
        return len(await other_process.calls()) == 5 and "sleep" in str(
            journaled(journal, "tools/call")
        )

    await eventually(shows_all)
    assert (await other_process.calls(1))[0].duration_ms is None
    slow.cancel()
    await asyncio.wait([slow])

    calls = await box.calls()
    assert [(call.tool, call.outcome) for call in reversed(calls)] == [
        ("echo", "ok"),
        ("fail", "failed"),
        ("no\ufffdsuch", "refused"),
        ("die", "unknown"),
        ("sleep", "unknown"),
    ]
    assert all(call.duration_ms > 0 for call in calls)
    assert await box.calls(2, before=calls[1].started_at) == calls[2:4]


async def test_old_records_are_dropped(toolbox):
    box = toolbox({}, tool_record_days=1e-12)
    await box.call("p", "echo", {})
    assert await box.calls() == []
