"""The Python API: its methods, its callback, and `mcp_agent`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from mcp_agent import _client
from mcp_agent.execution.sandbox import run_python_plan
from runwright import AsyncRunwright, Conflict, Decision, InvalidInput, Runwright
from runwright.testing import ModelServer
from tests.approvals.support import post, source
from tests.planner.support import finish, tool
from tests.support.server import eventually

ARGUMENTS = {"channel": "#a", "text": "hi"}


def test_a_blocking_callback_answers_one_call_at_a_time(home, shop):
    asked = []

    def decide(approval):
        asked.append(text := approval.arguments["text"])
        assert client.approvals.get(approval.id).state == "pending"
        edit = Decision(arguments=approval.arguments | {"text": "edited"})
        return {"yes": True, "no": False, "edit": edit, "many": Decision(always=True)}[text]

    with Runwright(home=home, confirm="writes", on_approval=decide) as client:
        code = f"""
            sent = [await {post("yes")}, await {post("no")}]
            assert not sent[1]['successful']
            sent.append(await {post("edit")})
            sent += await asyncio.gather(*({post("many")} for _ in range(5)))
            return [each['error_code'] for each in sent]
        """
        assert client.tools.run(source(code)).result == [None, "denied", *[None] * 6]
        assert client.tools.calls()[-1].approved_via == "callback"
        (rule,) = client.approvals.rules()
        assert client.approvals.revoke(rule.id) == [rule]
    assert asked == ["yes", "no", "edit", "many"] and shop.posts[:2] == ["yes", "edited"]


@pytest.mark.anyio
@pytest.mark.parametrize("verdict", [lambda: "no", lambda: 1 / 0], ids=["text", "error"])
async def test_a_faulty_callback_approves_nothing(home, shop, caplog, verdict):
    async def decide(_approval):
        return verdict()

    async with AsyncRunwright(home=home, confirm="writes", on_approval=decide) as client:
        assert await client.approvals.wait(0.01) == []
        sending = asyncio.create_task(client.tools.call("shop", "post", ARGUMENTS))
        await eventually(lambda: "goes on waiting" in caplog.text)
        (asked,) = await client.approvals.list()
        with pytest.raises(InvalidInput, match="next_calls"):
            await client.approvals.approve(asked.id, next_calls=-1)
        await client.approvals.deny(asked.id, reason="No")
        with pytest.raises(Conflict):
            await client.approvals.approve(asked.id)
        assert (await sending)["error_code"] == "denied" and not shop.posts


@pytest.mark.anyio
async def test_a_slow_callback_outlasts_a_run_that_is_suspended(home, shop):
    async def decide(approval):
        async def is_suspended():
            return (await client.runs.status(approval.run_id)).last_event == "Waiting: approval"

        await eventually(is_suspended)
        return True

    with ModelServer(lambda _request: finish()) as model:
        model.queue(tool("shop", "post", **ARGUMENTS))
        settings = {"confirm": "writes", "approval_hold": 0, "tool_search": "keyword"}
        async with AsyncRunwright(
            home=home, on_approval=decide, **settings, **model.settings
        ) as client:
            run_id = (await client.planner.submit("Post")).run_id
            assert [step.success async for step in client.planner.follow(run_id)] == [True, True]
    assert shop.posts == ["hi"]


def test_mcp_agent_waits_and_says_so(home, shop, monkeypatch, caplog):
    monkeypatch.setenv("RUNWRIGHT_HOME", str(home))
    with ThreadPoolExecutor() as pool, Runwright(user="ada") as person:
        try:
            plan = pool.submit(run_python_plan, source(f"await {post('hi')}"), user_id="ada")
            (asked,) = person.approvals.wait(60)
            asyncio.run(eventually(lambda: f"review --home {home} --user ada" in caplog.text))
            assert not shop.posts
            person.approvals.approve(asked.id)
            assert plan.result().success and shop.posts == ["hi"]
        finally:
            _client.close()
