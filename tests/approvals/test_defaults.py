"""With no flag, every interface makes a write wait, and says how to answer."""

import asyncio
import json
import subprocess

import pytest

from runwright import AsyncRunwright, InvalidInput
from runwright.gate.run_journal import RunJournal
from tests.approvals.support import answer, call, post, source, start_plan, waiting
from tests.saved.support import ANNOUNCE, YEARLY, save
from tests.support.server import RUNWRIGHT, environment, eventually, run_cli, run_cli_here, serve
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio

ARGUMENTS = json.dumps({"channel": "#a", "text": "typed"})


def test_a_call_that_a_person_types_is_their_approval(home, shop):
    assert run_cli(home, "tools", "call", "shop", "post", ARGUMENTS).returncode == 0
    assert shop.posts == ["typed"]
    (recorded,) = json.loads(run_cli_here(home, "tools", "history", "--json").stdout)
    assert (recorded["approved_by"], recorded["approved_via"]) == ("dev-local", "typed")


@pytest.mark.parametrize("command", ["tools call saved announce", "schedules run {}", "worker"])
async def test_a_command_whose_call_waits_says_how_to_answer(app, shop, home, tmp_path, command):
    await save(app, "announce", ANNOUNCE)
    cron = "* * * * * *" if command == "worker" else YEARLY
    words = command.format((await app.schedules.create("ada", "announce", cron)).schedule_id)
    with (
        (log := tmp_path / "log").open("w") as stderr,
        subprocess.Popen(
            [*RUNWRIGHT, *words.split()],
            env=environment(home, user="ada", drain_timeout=0),
            stdin=subprocess.DEVNULL,
            stderr=stderr,
        ) as process,
    ):
        try:
            how = f"`runwright approvals review --home {home} --user ada`"
            await eventually(lambda: how in log.read_text())
            assert "shop.post waits" in log.read_text() and not shop.posts
            await answer(app, *await waiting(app))
            await eventually(lambda: shop.posts == ["hi 1"])
        finally:
            process.terminate()


async def test_a_program_is_told_of_a_call_that_waits_in_another_process(shop, home, caplog):
    async with serve(home, user="ada") as agent, AsyncRunwright(home=home, user="ada") as client:
        notebook = await client.notebooks.create("Shared")
        warm = await notebook.add_code("1")
        await agent.call("cell_execute", sessionId=notebook.id, cellId=warm.id)
        running = asyncio.create_task(notebook.run(source(f"await {post('hi')}")))
        await eventually(lambda: "shop.post waits for approval. To answer, run" in caplog.text)
        await client.approvals.approve((await client.approvals.list())[0].id)
        assert (await running).success and shop.posts == ["hi"]


async def test_a_run_keeps_its_starters_confirm_in_a_process_that_has_none(make_app, shop):
    starter, worker = make_app(serve_runs=False), make_app(confirm="off")
    await save(starter, "announce", ANNOUNCE)
    run_id = await starter.saved.start("ada", "announce", {})
    finishing = asyncio.create_task(worker.runs.wait_or_cancel("ada", run_id))
    (asked,) = await waiting(starter)
    assert not shop.posts
    await answer(starter, asked)
    assert (await finishing).status == "completed"


async def test_a_tool_that_is_said_to_only_read_counts_as_a_read(make_app, home, shop):
    write_config(home, db=puppet(tools=["select", "drop"]), shop=shop.entry)
    app, other = make_app(), make_app()
    selects = "await asyncio.gather(*(call_tool('db', 'select', {'n': n}) for n in range(2)))"
    plan = start_plan(app, selects)
    first, _ = await waiting(app, 2)
    (rule,) = (await answer(app, first, only_reads=True)).rules
    assert (await plan).success and rule.only_reads

    await save(other, "rows", source("async def main(): await call_tool('db', 'select')"))
    run = await other.runs.wait_or_cancel("ada", await other.saved.start("ada", "rows", {}))
    journal = await RunJournal.load(
        other.tools.for_user("ada").gate.journal, [run.run_id], shorten=str
    )
    assert [(each.outcome, each.read_only) for each in journal.entries] == [("ok", True)]

    for user, tool, settings in [
        ("ada", "drop", {}),
        ("bob", "select", {}),
        ("ada", "select", {"confirm_tools": "db.select"}),
    ]:
        asking = make_app(**settings)
        calling = asyncio.create_task(asking.tools.for_user(user).call("db", tool, {}))
        await answer(app, *await waiting(app, user=user), user=user, approve=False)
        assert (await calling)["error_code"] == "denied"

    posting = call(app)
    with pytest.raises(InvalidInput, match="marks no reads"):
        await answer(app, *await waiting(app), only_reads=True)
    posting.cancel()
    await waiting(app, 0)
    await app.approvals.revoke("ada", [rule.id])
    plan = start_plan(app, selects)
    await waiting(app, 2)
    plan.cancel()


@pytest.mark.parametrize(
    ("settings", "keys", "cause"),
    [
        ({"read_only": True}, {}, "--read-only"),
        ({"deny_tools": "shop.delete*"}, {}, "--deny-tools"),
        ({"allow_tools": "shop.look"}, {}, "--allow-tools"),
        ({}, {"denyTools": ["delete-row"]}, "denyTools in mcp.json"),
        ({}, {"allowTools": ["look"]}, "allowTools in mcp.json"),
    ],
)
async def test_a_refusal_names_the_setting(make_app, home, shop, settings, keys, cause):
    write_config(home, shop=shop.entry | keys)
    app = make_app(**settings)
    assert f"shop.delete-row is refused by {cause}" in (await call(app, "delete-row"))["error"]
    assert "offers no tool 'nothing'" in (await call(app, "nothing"))["error"]
    ran = await start_plan(app, "from sandbox_py.servers import shop\nawait shop.delete_row()")
    assert f"is refused by {cause}" in ran.error


async def test_doctor_does_not_call_a_saved_tool_unasked(app, home):
    await save(app, "announce", ANNOUNCE)
    checks = json.loads(run_cli(home, "doctor", "--json", user="ada").stdout)["checks"]
    assert [each["status"] for each in checks if each["name"] == "approvals"] == ["ok"]
