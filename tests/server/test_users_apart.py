"""Another user's things look exactly like things that don't exist.

The walk follows the server's own lists. A new tool or template is covered by itself, unless it
has an argument that the walk doesn't know, and then the walk fails until it is taught.
"""

import itertools
import json
import re
from contextlib import AsyncExitStack

import pytest
from mcp import MCPError

from benchmarks.harness.stdio import BARE_SERVER
from runwright.testing import ModelServer
from tests.support.server import GENERATIONS, serve_http

pytestmark = pytest.mark.anyio

SECRET = "secret-of-{}"
REFERENCES = {"sessionId", "cellId", "executionId", "run_id", "continue_run_id", "server"}
REFERENCES |= {"tool", "schedule_id"}
OTHER_ARGUMENTS = {
    "code": "return 1",
    "content": "print(1)",
    "cron": "@yearly",
    "mode": "single",
    "name": "walk",
    "newIndex": 0,
    "node_id": "merged",
    "packages": ["six"],
    "path": "notes.txt",
    "task": "Say hello",
    "title": "Walk",
    "type": "code",
}
LOOKS_LIKE_A_REFERENCE = re.compile(r"(Id|_id)s?$")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    entry = {"command": BARE_SERVER[0], "args": BARE_SERVER[1:]}
    servers = {f"only-{user}": {**entry, "users": [user]} for user in ("ada", "bob")}
    (home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    with ModelServer() as models, serve_http(home, env=models.env, confirm="off") as server:
        yield server


@pytest.fixture(scope="module", params=GENERATIONS)
async def users(server, request):
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(server.connect(name, request.param))
            for name in ("ada", "bob")
        ]


async def make_things(session, user):
    """One thing of each kind, by the name of the argument that refers to it."""
    secret = SECRET.format(user)
    created = await session.call("notebook_create", title=secret, language="python")
    session_id = created["session"]["sessionId"]
    source = f"print({secret!r})"
    ran = await session.call(
        "cell_create", sessionId=session_id, type="code", content=source, run=True
    )
    await session.call("file_put", sessionId=session_id, path="notes.txt", content=secret)
    run_id = (await session.call("smartspawn_run_create", task=secret, mode="single"))["run_id"]
    finished = await session.call("smartspawn_run_result", run_id=run_id, wait_seconds=60)
    assert finished["status"] == "completed", finished
    task_id = (await session.call("agent_run", task=secret, budget={"max_steps": 1}))["run_id"]
    await session.call("smartspawn_run_result", run_id=task_id, wait_seconds=60)
    cell_id = ran["cell"]["id"]
    slow = await session.call("notebook_create", title=secret, language="python")
    slow = {"sessionId": slow["session"]["sessionId"]}
    await session.call("cell_create", **slow, type="code", content="import time; time.sleep(20)")
    tool = f"tool_{session_id}"
    await session.call("tool_save", name=tool, code=f"def main(): return {secret!r}")
    schedule = await session.call("schedule_create", tool=tool, cron="@yearly")
    return {
        "tool": tool,
        "schedule_id": schedule["schedule_id"],
        "sessionId": session_id,
        "cellId": cell_id,
        "executionId": (await session.call("notebook_execute", **slow, wait=0))["executionId"],
        "run_id": run_id,
        "continue_run_id": task_id,
        "server": f"only-{user}",
    }


def made_up(things):
    """Ids of the same form, which nobody has."""
    return {name: value[:-1] + ("1" if value[-1] == "0" else "0") for name, value in things.items()}


async def doors(session):
    """Each tool and template: its name, its references, and a function of them that uses it."""
    found = []
    for tool in (await session.client.list_tools()).tools:
        names = set(tool.input_schema.get("properties", {}))
        if tool.name == "tool_save":  # It takes one source at a time.
            names.remove("run_id")
        needed = set(tool.input_schema.get("required", []))
        needed |= {"content"} if tool.name == "file_put" else set()
        needed |= {"cron"} if tool.name in ("schedule_create", "schedule_update") else set()
        needed |= set(filter(LOOKS_LIKE_A_REFERENCE.search, names))
        others = {name: OTHER_ARGUMENTS[name] for name in needed - REFERENCES}

        async def call(user, references, tool=tool.name, others=others):
            result = await user.client.call_tool(tool, others | references)
            return not result.is_error, result.content[0].text

        found.append((tool.name, sorted(names & REFERENCES), call))
    for template in (await session.client.list_resource_templates()).resource_templates:

        async def read(user, references, uri=template.uri_template):
            try:
                return True, await user.read(uri.format(**references))
            except MCPError as error:
                return False, error.error.model_dump_json()

        found.append((template.uri_template, re.findall(r"{(\w+)}", template.uri_template), read))
    return found


async def snapshot(session, things):
    notebook = {"sessionId": things["sessionId"]}
    return [
        await session.call("notebook_open", **notebook),
        await session.call("cell_output", **notebook, cellId=things["cellId"]),
        await session.call("smartspawn_run_result", run_id=things["run_id"]),
    ]


async def test_no_tool_or_resource_tells_of_another_users_things(users):
    ada, bob = users
    adas, bobs = await make_things(ada, "ada"), await make_things(bob, "bob")
    nobodys, before = made_up(adas), await snapshot(ada, adas)
    answers = []

    async def answer(use, references, foreign):
        accepted, text = await use(bob, references)
        for name in foreign:
            text = text.replace(references[name], name)
        answers.append(text)
        return accepted, text

    for door, names, use in await doors(bob):
        if not names:
            await answer(use, {}, [])
        # Also a mix, such as Bob's own notebook with Ada's cell.
        for count in range(1, len(names) + 1):
            for foreign in itertools.combinations(names, count):
                own = {name: bobs[name] for name in names}
                theirs = await answer(use, own | {name: adas[name] for name in foreign}, foreign)
                unknown = await answer(
                    use, own | {name: nobodys[name] for name in foreign}, foreign
                )
                assert theirs == unknown, (door, foreign)
                assert not theirs[0], (door, foreign)

    assert await bob.refused("tool_save", name="a", run_id=adas["continue_run_id"]) == (
        await bob.refused("tool_save", name="a", run_id=nobodys["continue_run_id"])
    ).replace(nobodys["continue_run_id"], adas["continue_run_id"])
    for resource in (await bob.client.list_resources()).resources:
        answers += [resource.model_dump_json(), await bob.read(resource.uri)]
    everything = "\n".join(answers)
    assert SECRET.format("bob") in everything
    assert [text for text in (SECRET.format("ada"), *adas.values()) if text in everything] == []
    assert await snapshot(ada, adas) == before


async def test_the_walk_reaches_the_owners_things(server):
    """The control: the refusals above are not due to the walk's other arguments."""
    async with server.connect("ada") as ada:
        things = await make_things(ada, "ada")
        deleting_last = sorted(await doors(ada), key=lambda door: ("delete" in door[0], door[0]))
        for door, names, use in deleting_last:
            if names:
                accepted, text = await use(ada, {name: things[name] for name in names})
                assert accepted, (door, text)


async def test_code_reaches_only_its_users_tool_connections(users):
    code = "from sandbox_py import call_tool\nreturn await call_tool({!r}, 'empty', {{}})"
    ada, bob = users
    own = await ada.call("code_run", code=code.format("only-ada"))
    assert own["result"]["data"] == {"success": True}
    theirs = await bob.call("code_run", code=code.format("only-ada"))
    unknown = await bob.call("code_run", code=code.format("only-eve"))
    for key in ("result", "error"):
        assert json.dumps(theirs[key]).replace("only-ada", "only-eve") == json.dumps(unknown[key])
