"""Another server's own questions go to the person."""

import asyncio
import json

import pytest
from mcp_types import ElicitResult

from runwright import InvalidInput
from tests.approvals.support import Shop, answer, outwait, post, source, start_plan, waiting
from tests.support.server import serve, serve_http
from tests.tools.support import NEWER_SERVER, entry, real, write_config

pytestmark = pytest.mark.anyio

ASKS = "trigger-elicitation-request"
HOTEL = entry(NEWER_SERVER, env={"ASKS": "1"}, readOnlyTools=["*"])


async def test_the_older_generation_asks_with_the_clocks_stopped(make_app, home):
    write_config(home, everything=real("everything", readOnlyTools=["*"]))
    assert ASKS not in str(await make_app(confirm="off").tools.for_user("ada").list_tools())
    app = make_app(confirm="writes", tool_timeout=60)
    await app.tools.for_user("ada").servers(fresh=True)
    code = f"return (await call_tool('everything', {ASKS!r}))['data']"

    plan = start_plan(app, code, timeout=60)
    (asked,) = await waiting(app)
    assert (asked.kind, asked.tool) == ("question", ASKS) and asked.arguments["message"]
    await outwait(app, asked, 60)
    for bad in ({}, {"name": 5}, {"name": "Ada", "unasked": {}}):
        with pytest.raises(InvalidInput, match="doesn't fit the question"):
            await answer(app, asked, arguments=bad)
    await answer(app, asked, arguments={"name": "Ada Lovelace"})
    assert "Ada Lovelace" in str((await plan).result)

    plan = start_plan(app, code)
    await answer(app, *await waiting(app), approve=False)
    assert "declined" in str((await plan).result)

    plan = start_plan(app, code)
    await waiting(app)
    plan.cancel()
    await waiting(app, 0)


async def test_each_question_of_the_newer_generation_belongs_to_its_call(make_app, home):
    write_config(home, hotel=HOTEL)
    app = make_app(confirm="writes")
    toolbox = app.tools.for_user("ada")
    rome, oslo = (
        asyncio.create_task(toolbox.call("hotel", "book", {"city": city}))
        for city in ("Rome", "Oslo")
    )
    await waiting(app, 2)
    rome.cancel()
    (asked,) = await waiting(app)
    assert asked.arguments == {"message": "How long in Oslo?"}
    await answer(app, asked, arguments={"nights": "3"})
    assert "Oslo: accept {'nights': 3}" in str((await oslo)["data"])


@pytest.mark.slow
async def test_a_question_reaches_the_hosts_dialog(home):
    async def person(context, params):
        assert "hotel.book asks" in params.message
        return ElicitResult(
            action="accept", content=dict.fromkeys(params.requested_schema["properties"], 2)
        )

    write_config(home, hotel=HOTEL)
    code = source("return (await call_tool('hotel', 'book', {'city': 'Rome'}))['data']")
    async with serve(home, dialog=person, confirm="writes") as agent:
        assert "{'nights': 2}" in str((await agent.call("code_run", code=code))["result"])


@pytest.mark.slow
async def test_a_task_of_another_server_asks(make_app, home, tmp_path):
    """The other server is a runwright, whose task waits for an approval of its own."""
    shop = Shop(tmp_path / "other")
    with serve_http(tmp_path / "other", confirm="writes", task_after=0.01) as other:
        headers = {"Authorization": f"Bearer {await other.token('ada')}"}
        write_config(home, other={"url": f"{other.url}/mcp", "headers": headers})
        app = make_app(confirm="writes", read_only_tools="other.*")
        code = {"code": source(f"await {post('far')}")}
        running = asyncio.create_task(app.tools.for_user("ada").call("other", "code_run", code))
        (asked,) = await waiting(app)
        assert "far" in json.dumps(asked.arguments)
        await answer(app, asked, arguments={"decision": "approve"})
        assert (await running)["data"]["success"] and shop.posts == ["far"]
