"""What the server does for every toolset, on each transport and in each generation."""

import json

import anyio
import pytest
from mcp import MCPError

from tests.server.sample import OPTIONS
from tests.support.server import GENERATIONS, serve, serve_http

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def http_server(tmp_path_factory):
    with serve_http(tmp_path_factory.mktemp("home"), progress_interval=0.05, **OPTIONS) as server:
        yield server


@pytest.fixture(
    scope="module",
    params=[(transport, each) for transport in ("stdio", "http") for each in GENERATIONS],
    ids="-".join,
)
async def session(request, http_server, tmp_path_factory):
    transport, generation = request.param
    home = tmp_path_factory.mktemp("home")
    async with (
        serve(home, "--user", "Ada", generation=generation, progress_interval=0.05, **OPTIONS)
        if transport == "stdio"
        else http_server.connect("Ada", generation)
    ) as session:
        session.is_remote = transport == "http"
        yield session


async def test_a_tool_is_described_compactly(session):
    echo = (await session.client.list_tools()).tools[0]
    assert (echo.name, echo.description) == ("echo", "Gives its arguments back.")
    assert echo.annotations.read_only_hint and not echo.annotations.destructive_hint
    assert echo.output_schema["type"] == "object"
    text, texts = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
    assert echo.input_schema == {
        "type": "object",
        "required": ["text"],
        "properties": {
            "text": text,
            "howMany": {"type": "integer", "default": 3, "minimum": 0},
            "flag": {"type": "boolean"},
            "names": texts,
            "role": {"type": "object", "properties": {"title": text, "stack": texts}},
            "kind": {"type": "string", "enum": ["a", "b"], "default": "a"},
        },
    }


async def test_the_call_knows_its_caller(session):
    caller = (await session.call("whoami"))["value"]
    assert (caller["user"], caller["remote"]) == ("ada", session.is_remote)


async def test_json_in_strings_is_accepted(session):
    role = {"title": "[1]", "stack": ["x"]}
    clean = await session.call("echo", text="t", howMany=5, flag=True, names=["a"], role=role)
    nested = json.dumps({**role, "stack": '["x"]'})
    sent = {"howMany": "5", "flag": "true", "names": '["a"]', "role": nested}
    assert await session.call("echo", text="t", **sent) == clean


async def test_text_that_looks_like_json_stays_text(session):
    for text in ['{"a": 1}', "[1]", "null", "true", "12", '"quoted"', ""]:
        echoed = await session.call("echo", text=text, names=json.dumps([text]))
        assert (echoed["value"]["text"], echoed["value"]["names"]) == (text, [text])


async def test_null_stands_for_a_missing_argument(session):
    echoed = await session.call("echo", text="t", howMany=None, names="null", kind=None)
    assert echoed == await session.call("echo", text="t")


async def test_bad_arguments_are_named(session):
    message = await session.refused("echo", howMany=-1, names="[oops", txet="t")
    for part in ("text: Field required", "howMany:", "names:", "txet: Unknown", "text, howMany?"):
        assert part in message
    assert "whoami" in await session.refused("no_such_tool")


async def test_an_error_is_a_refusal_and_a_bug_tells_nothing(session):
    assert await session.refused("trouble", kind="unknown") == "No such thing. List them."
    message = await session.refused("trouble", kind="bug")
    assert "Internal error" in message and "secret" not in message


async def test_awkward_results_leave_the_connection_working(session):
    assert await session.call("trouble", kind="surrogate") == {"value": "a?b"}
    assert await session.call("trouble", kind="nan") == {"value": None}
    assert "nested too deeply" in await session.refused("trouble", kind="deep")


async def test_images_follow_the_json(session):
    text, image = (await session.client.call_tool("trouble", {"kind": "image"})).content
    assert (text.type, image.data, image.mime_type) == ("text", "aGk=", "image/png")


async def test_a_silent_call_keeps_sending_progress(session, gate):
    seen = []

    async def note(progress, _total, message):
        seen.append((progress, message))
        if len(seen) == 4:
            gate.open()

    result = await session.client.call_tool("gate", gate.arguments, progress_callback=note)
    assert result.structured_content == {"value": "through"}
    assert seen[3][1] == "At the gate"
    assert len({progress for progress, _ in seen}) == len(seen)


async def test_a_cancelled_call_stops_and_can_clean_up(session, gate):
    async with anyio.create_task_group() as calls:
        calls.start_soon(session.client.call_tool, "gate", gate.arguments)
        await gate.reached()
        await session.call("whoami")
        calls.cancel_scope.cancel()
    await gate.cleaned_up()


async def test_resources(session):
    listed = (await session.client.list_resources()).resources
    assert [each.uri for each in listed] == ["sample://about", "sample://pair/ada/1"]
    (template,) = (await session.client.list_resource_templates()).resource_templates
    assert template.uri_template == "sample://pair/{left}/{right}"
    assert await session.read("sample://about") == "About"
    assert json.loads(await session.read("sample://pair/a%20b/c")) == {"value": ["a b", "c"]}
    for uri, message in (("sample://pair/missing/x", "No such pair"), ("x://y", "sample://about")):
        with pytest.raises(MCPError, match=message):
            await session.read(uri)


async def test_prompts(session):
    (prompt,) = (await session.client.list_prompts()).prompts
    assert [(each.name, each.required) for each in prompt.arguments] == [
        ("name", True),
        ("times", False),
    ]
    filled = await session.client.get_prompt("greet", {"name": "Bo", "times": "2"})
    assert filled.messages[0].content.text == "Hello Bo!Hello Bo!"
    with pytest.raises(MCPError, match="name: Field required"):
        await session.client.get_prompt("greet")
