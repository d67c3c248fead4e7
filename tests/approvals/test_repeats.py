"""Repeats, unknown outcomes and waits for a turn, in each interface."""

import asyncio
import json

import pytest
from mcp_types import ElicitResult

from runwright import AsyncRunwright, Decision, InvalidInput
from tests.approvals.support import answer, source, waiting
from tests.approvals.test_commands import cli, terminal  # noqa: F401
from tests.approvals.test_dialogs import APPROVE, DECLINE, Host
from tests.saved.support import call, data, run, save
from tests.saved.test_once import INBOX, LOSES_ITS_ANSWER
from tests.support.server import GENERATIONS, eventually, serve
from tests.web.support import new_notebook

pytestmark = pytest.mark.anyio

REWORDED = {"names": ["a"], "words": " at 10"}


@pytest.fixture
def app(make_app, shop):
    return make_app(confirm="off", replay_wait=0.05)


async def cut_short(app):
    """Leaves the write `a at 9` carried."""
    await save(app, "inbox", INBOX)
    await call(app, "inbox", names=["a", "x"], fails_at="x", words=" at 9")


async def both_questions(app):
    """Gives a call that waits, its repeat, and an outcome."""
    await cut_short(app)
    await save(app, "lossy", LOSES_ITS_ANSWER)
    await data(app, "lossy", names=["b"])
    sending = asyncio.create_task(data(app, "inbox", **REWORDED))
    outcome, repeat = await waiting(app, 2)
    return sending, repeat, outcome


async def test_commands_show_both_calls_and_answer_one_at_a_time(app, shop, cli):  # noqa: F811
    sending, repeat, outcome = await both_questions(app)
    listed = (await cli("approvals", "list")).stdout
    assert "shop.post may repeat an earlier call" in listed
    assert 'earlier: "a at 9"\n    now:     "a at 10"\n    changed: "9" -> "10"' in listed
    assert f"approvals skip    {outcome.id}  # It arrived" in listed
    for command in ("approve", "deny"):
        refused = await cli("approvals", command, repeat.id, outcome.id)
        assert refused.returncode == 2 and "an answer of its own" in refused.stderr
    assert "done already" in (await cli("approvals", "skip", repeat.id)).stdout
    await sending
    await cli("approvals", "approve", outcome.id)
    assert "Answer: It didn't arrive" in (await cli("approvals", "show", outcome.id)).stdout
    assert shop.posts == ["a at 9"]


async def test_no_single_key_answers_them_at_a_prompt(app, shop, home):
    sending, *_ = await both_questions(app)
    with terminal(home, "approvals", "review") as screen:
        for line in ("y", "n", "send", "arrived", "y", "s", "a", "", "send"):
            await screen.reply("as a whole word: ", line)
        await sending
    assert shop.posts == ["a at 9", "a at 10"]
    assert await data(app, "lossy", names=["b"]) == ["ok"]


async def test_a_callback_answers_them_only_with_a_decision(app, shop, home, caplog):
    await cut_short(app)
    await save(app, "lossy", LOSES_ITS_ANSWER)
    verdicts = [True, Decision(always=True), Decision(skip=True)]
    options = {"home": home, "user": "ada", "confirm": "off", "replay_wait": 0.05}
    async with AsyncRunwright(**options, on_approval=lambda _: verdicts.pop(0)) as client:
        for count, give in enumerate((client.approvals.deny, client.approvals.skip), 1):
            sending = asyncio.create_task(client.saved.call("inbox", REWORDED))
            await eventually(lambda: caplog.text.count("approve or skip") == count)  # noqa: B023
            (repeat,) = await client.approvals.list()
            with pytest.raises(InvalidInput, match="only a reason"):
                await answer(app, repeat, skip=True, always=True)
            await give(repeat.id)
            await sending
        await client.saved.call("lossy", {"names": ["b"]})
        await waiting(app, 0)
    assert "shop.die may or may not have arrived" in caplog.text
    assert await data(app, "lossy", names=["b"]) == ["ok"] and shop.posts == ["a at 9"]


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_a_dialog_takes_only_their_own_answers(app, shop, home, generation):
    await cut_short(app)
    await save(app, "lossy", LOSES_ITS_ANSWER)
    await save(app, "strict", LOSES_ITS_ANSWER.replace("return outcomes", "assert False"))
    host, options = Host(), {"user": "ada", "confirm": "off", "replay_wait": 0.05}
    async with serve(
        home, generation=generation, dialog=host, list_saved_tools=True, **options
    ) as agent:
        for host.reply in (APPROVE, DECLINE):
            ran = await agent.call("saved_inbox", **REWORDED)
            assert ran["approvals"][0]["kind"] == "repeat" and "Only the user" in ran["message"]
            await answer(app, *await waiting(app), approve=False)
            await agent.call("code_result", executionId=ran["executionId"], wait=30)
        assert host.forms[0].message.splitlines()[:2] == [
            "shop.post may repeat an earlier call.",
            'channel: "#a", text: "a at 10". Changed: text: "9" -> "10"',
        ]
        host.reply = ElicitResult(action="accept", content={"answer": "done"})
        assert (await agent.call("saved_inbox", **REWORDED))["state"] == "finished"

        host.reply = ElicitResult(action="accept", content={"answer": "arrived"})
        ran = await agent.call("saved_lossy", names=["b"])
        assert ran["data"] == ["unknown"] and "may or may not have arrived" in ran["message"]
        assert (await agent.call("saved_lossy", names=["b"]))["data"] == ["ok"]
        failed = await agent.request("tools/call", name="saved_strict", arguments={"names": ["b"]})
        assert "may or may not have arrived" in json.dumps(failed)

        await app.saved.set_state("ada", "lossy", {})
        host.reply, ended = DECLINE, await run(app, "lossy", names=["b"])
        result = await agent.call("smartspawn_run_result", run_id=ended.run_id)
        assert result["status"] == "completed" and result["approvals"][0]["kind"] == "outcome"
    assert shop.posts == ["a at 9"] and len(shop.calls("die")) == 3


async def test_a_call_that_waits_for_its_turn_says_for_what(make_app, shop, home, caplog):
    app = make_app(confirm="writes")
    await save(app, "inbox", INBOX)
    first = await app.saved.start("ada", "inbox", {"names": ["a"]})
    ending = asyncio.create_task(app.runs.wait("ada", first))
    (asked,) = await waiting(app)
    reason = f"inbox runs one call at a time, and waits for run {first}."
    code = source("await call_tool('saved', 'inbox', {'names': ['a']})")
    options = {"user": "ada", "serve_runs": False}
    async with (
        serve(home, max_wait=0.3, list_saved_tools=True, **options) as agent,
        AsyncRunwright(home=home, **options) as client,
    ):
        with terminal(home, "tools", "call", "saved", "inbox", '{"names": ["a"]}') as screen:
            calling = asyncio.create_task(client.saved.call("inbox", {"names": ["a"]}))
            ran = await agent.call("code_run", code=code)

            async def says(text, tool, **arguments):
                return text in json.dumps(await agent.call(tool, **arguments, wait=0))

            await eventually(lambda: says(reason, "code_result", executionId=ran["executionId"]))
            behind = await agent.call("saved_inbox", names=["a"])
            assert behind["state"] == "running"
            following = {"executionId": behind["executionId"]}
            await eventually(lambda: says("for an earlier call", "code_result", **following))
            book, (cell,) = await new_notebook(agent, code)
            ids = {"sessionId": book, "cellId": cell}
            await agent.call("cell_execute", **ids, wait=0)
            await eventually(lambda: says("one call at a time", "cell_output", **ids))
            await screen.read_until(reason)
            await eventually(lambda: reason in caplog.text)
            await answer(app, asked)
            assert await ending == "completed" and (await calling)["successful"]
            await eventually(lambda: screen.process.poll() is not None)
    assert shop.posts == ["a"]
