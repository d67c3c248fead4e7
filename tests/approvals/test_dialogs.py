"""Only a person's answer counts, in every kind of dialog, on default settings."""

import asyncio
import contextlib

import pytest
from mcp_types import ElicitResult

from tests.approvals.support import GATHERING, Shop, answer, post, source, waiting
from tests.support.server import GENERATIONS, eventually, serve
from tests.tools.support import NEWER_SERVER, entry, puppet, real, write_config
from tests.web.support import new_notebook

pytestmark = pytest.mark.anyio

LEGACY, MODERN = GENERATIONS
APPROVE = ElicitResult(action="accept", content={"decision": "approve"})
DECLINE = ElicitResult(action="decline")
POST = source(f"return (await {post('hi')})['outcome']")


class Host:
    """Answers each dialog with `reply`, or with what that function makes of the form."""

    def __init__(self, reply=APPROVE, seconds=0):
        self.reply, self.seconds, self.forms = reply, seconds, []

    async def __call__(self, context, form):
        self.forms.append(form)
        await asyncio.sleep(self.seconds)
        return self.reply(form) if callable(self.reply) else self.reply


def with_defaults(form):
    fields = form.requested_schema["properties"]
    content = {name: field["default"] for name, field in fields.items() if "default" in field}
    return ElicitResult(action="accept", content=content)


@pytest.fixture
def declines_at_once(clock):
    """A reply that comes too soon for a person's, however long it takes to arrive."""

    def reply(_form=None):
        clock.advance(seconds=-20)
        return DECLINE

    return reply


UNSEEN = [
    ElicitResult(action="accept"),
    ElicitResult(action="accept", content={}),
    ElicitResult(action="accept", content={"decision": "", "reason": ""}),
    with_defaults,
]


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_an_answer_that_no_person_gave_leaves_the_approval_open(
    app, shop, home, generation, declines_at_once
):
    host, replies = Host(), [*UNSEEN, declines_at_once]
    async with serve(home, generation=generation, dialog=host, user="ada") as agent:
        for count, host.reply in enumerate(replies, 1):
            ran = await agent.call("code_run", code=POST)
            assert ran["state"] == "waiting" and "approvals review" in ran["message"]
            assert len(host.forms) == len(await app.approvals.pending("ada")) == count
        assert not shop.posts
        await answer(app, (await waiting(app, len(replies)))[-1])
        assert (await agent.call("code_result", executionId=ran["executionId"]))["result"] == "ok"

        host.reply, host.seconds = DECLINE, 1.1
        assert (await agent.call("code_run", code=POST))["result"] == "refused"
    assert shop.posts == ["hi"]


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_a_dialog_appears_whatever_the_wait_is(app, shop, home, generation):
    host = Host(seconds=0.6)
    async with serve(home, generation=generation, dialog=host, user="ada") as agent:
        for count, wait in enumerate([{}, {"wait": 0}, {"wait": 0.3}, {"wait": 600}], 1):
            ran = await agent.call("code_run", code=POST, **wait)
            while ran["state"] != "finished":
                ran = await agent.call("code_result", executionId=ran["executionId"], wait=0)
            assert ran["result"] == "ok" and len(host.forms) == count

        book, (cell,) = await new_notebook(agent, source(f"await {post('cell')}"))
        ran = await agent.call("cell_execute", sessionId=book, cellId=cell, wait=0)
        while ran["state"] != "finished":
            ran = await agent.call("cell_output", sessionId=book, cellId=cell, wait=0)
    assert shop.posts == [*["hi"] * 4, "cell"]


@pytest.mark.parametrize("wait", [{}, {"wait": 30}], ids=["no wait", "wait"])
async def test_a_task_is_not_completed_while_its_dialog_is_due(
    app, shop, home, wait, declines_at_once
):
    options = {"generation": MODERN, "tasks": True, "dialog": Host(), "task_after": 0.01}
    async with serve(home, **options, user="ada") as agent:

        async def start():
            arguments = {"code": POST, **wait}
            made = await agent.request("tools/call", name="code_run", arguments=arguments)
            ids = {"taskId": made["taskId"]}
            while (task := await agent.request("tasks/get", **ids))["status"] == "working":
                await asyncio.sleep(0.05)
            assert task["status"] == "input_required"
            return ids, *task["inputRequests"]

        async def has_ended():
            return (await agent.request("tasks/get", **ids)).get("result")

        ids, key = await start()
        await agent.request("tasks/update", **ids, inputResponses={key: APPROVE.model_dump()})
        assert (await eventually(has_ended))["structuredContent"]["result"] == "ok"

        ids, key = await start()
        declined = {key: declines_at_once().model_dump()}
        await agent.request("tasks/update", **ids, inputResponses=declined)
        assert len(await app.approvals.pending("ada")) == 1


async def test_the_first_two_lines_say_what_is_done_to_what(home):
    write_config(home, mail=puppet(tools=["send", "delete"]))
    mail = {
        "body": "Dear Ada,\n" * 500,
        **{f"x{n}": n for n in range(80)},
        "bccList": ["eve@a.test"],
    }
    send, delete = f"call_tool('mail', 'send', {mail})", "call_tool('mail', 'delete', {'id': 7})"
    host = Host()
    async with serve(home, dialog=host, program=GATHERING) as agent:
        await agent.call("code_run", code=source(f"await {send}"))
        await agent.call("code_run", code=source(f"await asyncio.gather({delete}, {send})"))
    (one, first, *rest), (both, second, *_) = (form.message.split("\n") for form in host.forms)
    assert one == "Approve mail.send?" and first.startswith('bccList: ["eve@a.test"], x0: 0')
    assert first.endswith(" more") and len(first) < 500 and rest.count("    | Dear Ada,") == 500
    assert both.startswith("Approve 2 calls of mail.")
    assert "mail.delete id: 7" in second and 'mail.send bccList: ["eve@a.test"]' in second
    for form in host.forms:
        assert {each["type"] for each in form.requested_schema["properties"].values()} == {"string"}


async def test_a_person_says_in_the_dialog_that_a_tool_only_reads(home):
    write_config(home, db=puppet(tools=["select"]), shop=Shop(home).entry)
    host = Host(ElicitResult(action="accept", content={"decision": "only_reads"}))
    async with serve(home, dialog=host) as agent:
        code = source("for n in range(3): await call_tool('db', 'select', {'n': n})")
        assert (await agent.call("code_run", code=code))["success"] and len(host.forms) == 1
        host.reply = APPROVE
        await agent.call("code_run", code=POST)
    choices = [form.requested_schema["properties"]["decision"]["enum"] for form in host.forms]
    assert ["only_reads" in each for each in choices] == [True, False]


async def test_another_servers_question_needs_a_person_too(app, home, declines_at_once):
    hotel = entry(NEWER_SERVER, env={"ASKS": "1"}, readOnlyTools=["*"])
    write_config(home, hotel=hotel, everything=real("everything", readOnlyTools=["*"]))
    book = source("return (await call_tool('hotel', 'book', {'city': 'Rome'}))['data']")
    ask = source("return (await call_tool('everything', 'trigger-elicitation-request'))['data']")
    host = Host()
    async with serve(home, dialog=host, user="ada") as agent:
        for host.reply in (UNSEEN[0], with_defaults, declines_at_once):
            ran = await agent.call("code_run", code=ask)
            assert ran["state"] == "waiting"
            await agent.call("code_result", executionId=ran["executionId"], stop=True)
            await waiting(app, 0)
        kinds = {each["type"] for each in host.forms[0].requested_schema["properties"].values()}
        assert kinds == {"string", "boolean"}

        host.reply = ElicitResult(action="accept", content={"nights": "2"})
        assert "{'nights': 2}" in str((await agent.call("code_run", code=book))["result"])
        assert host.forms[-1].message.startswith("hotel.book asks:\nHow long in Rome?\n")


async def test_work_goes_on_when_the_host_gives_up_on_a_long_wait(app, shop, home, tmp_path):
    (folder := tmp_path / "data").mkdir()
    code = f"""
        import os
        open('{folder}/' + NAME, 'w').close()
        while not os.path.exists('{folder}/go'): await asyncio.sleep(0.02)
        await call_tool('shop', 'look', {{'from': NAME}})
    """
    async with serve(home, max_wait=0, mount=f"{folder}:rw", user="ada") as agent:
        book, (cell,) = await new_notebook(agent, source(code.replace("NAME", "'cell'")))
        calls = asyncio.gather(
            agent.call("cell_execute", sessionId=book, cellId=cell, wait=600),
            agent.call("code_run", code=source(code.replace("NAME", "'plan'")), wait=600),
        )
        await eventually(lambda: len(list(folder.iterdir())) == 2)
        calls.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await calls
        await agent.call("notebook_list")
        (folder / "go").touch()
        await eventually(lambda: len(shop.calls("look")) == 2)
