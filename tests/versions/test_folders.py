"""`export` and `apply`, on default settings."""

import json
import re
import shutil

import pytest

from runwright import AsyncRunwright, Conflict, InvalidInput
from tests.approvals.test_commands import cli, terminal  # noqa: F401
from tests.sandbox.test_packages import registry  # noqa: F401
from tests.saved.test_locks import TOOL, index, release  # noqa: F401
from tests.support.server import eventually
from tests.versions.support import MENDED, ORDERS, YEARLY, Office, fire, start_job

pytestmark = pytest.mark.anyio

ECHO = "def main(value=None, api_key: str = ''):\n    return value\n"


@pytest.fixture
def jobs(tmp_path):
    return tmp_path / "jobs"


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {each.relative_to(folder).as_posix(): each.read_text() for each in files}


def write(folder, **files):
    (folder / "tools").mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        data = text if isinstance(text, bytes) else text.encode()
        (folder / "tools" / name.replace("_", ".")).write_bytes(data)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


async def test_a_job_moves_to_a_server_and_sends_nothing_twice(
    client,
    office,
    jobs,
    tmp_path,
    database_url,
    cli,  # noqa: F811
):
    schedule_id = await start_job(client, office)
    # The next order is posted, and then its item fails. So its write is carried.
    failing = ORDERS.replace(' EUR")', " EUR\")\n    assert order['id'] in (1, 3) or 'ok' in order")
    await client.saved.save("orders", failing, keep_rules=True)
    office.receive(2, total=20)
    assert (await fire(client, schedule_id)).status == "failed"
    await client.saved.set_state("orders", {"z": 1, "a": 2})
    hook = await client.schedules.create("orders", webhook="github")
    assert "Wrote tools/orders.state.json" in (await cli("export", jobs, "--state")).stdout
    exported = contents(jobs)
    assert set(exported) == {f"tools/orders.{each}" for each in ("py", "toml", "state.json")}
    assert (
        hook.secret not in str(exported) and 'channel = "#sales"' in exported["tools/orders.toml"]
    )
    assert (await client.saved.export(jobs, state=True)).written == []
    assert (await client.saved.apply(jobs, state=True, prune=True)).changes == []

    there = Office(tmp_path / "server")
    there.receive(1, total=10), there.receive(2, total=20, ok=True), there.receive(3, total=30)
    async with AsyncRunwright(home=tmp_path / "server", database_url=database_url) as server:
        planned = await server.saved.apply(jobs, dry_run=True)
        assert "--state takes it along" in planned.notes[0] and await server.saved.list() == []
        done = await server.saved.apply(jobs, state=True)
        kinds = [each.kind for each in done.changes]
        assert kinds == ["tool", "schedule", "schedule", "rule", "state"]
        assert f"schedules secret {hook.schedule_id}" in " ".join(done.notes)
        assert (await server.saved.apply(jobs, state=True)).changes == []
        assert list(await server.saved.state("orders")) == ["z", "a"]
        await server.saved.export(tmp_path / "again", state=True)
        assert contents(tmp_path / "again") == exported
        assert (await fire(server, schedule_id)).status == "completed"
        assert there.posts == ["3: 30 EUR"]
        with pytest.raises(Conflict, match="remembers"):
            await server.saved.apply(jobs, state=True)

        bob = server.as_user("bob")  # His schedules can't have the same ids.
        await bob.saved.apply(jobs)
        assert (await bob.saved.apply(jobs)).changes == [] and len(await bob.schedules.list()) == 2
        assert len(await server.schedules.list()) == 2


async def test_apply_neither_deletes_nor_widens_unasked(client, office, jobs, home, cli):  # noqa: F811
    schedule_id = await start_job(client, office)
    await client.saved.export(jobs)
    source, job = jobs / "tools/orders.py", jobs / "tools/orders.toml"
    assert "runwright apply" in (await cli("tools", "save", jobs)).stderr
    edit(job, YEARLY, "0 9 * * *")
    with pytest.raises(Conflict, match="never applied"):
        await client.saved.export(jobs)
    edit(source, "order['total']", "order.get('amount') or order['total']")
    with pytest.raises(Conflict, match="never saved"):
        await client.saved.export(jobs)
    shown = (await cli("apply", jobs, "--dry-run")).stdout
    assert "~ tool orders" in shown and "+    await shop.post" in shown and "0 9 * * *" in shown
    assert (await client.saved.get("orders")).version == 1
    assert (await cli("apply", jobs)).stdout == shown
    assert (await cli("apply", jobs)).stdout == "Nothing to change.\n"
    (schedule,), (rule,) = await client.schedules.list(), await client.approvals.rules()
    assert (schedule.schedule_id, schedule.cron, rule.within) == (
        schedule_id,
        "0 9 * * *",
        "orders@2",
    )
    assert MENDED in (await client.saved.get("orders")).code

    await client.approvals.revoke(rule.id)
    await client.schedules.pause(schedule_id)
    copy = shutil.copytree(jobs, jobs.with_name("copy"))
    assert (await client.saved.export(copy)).written == ["tools/orders.toml"]
    edit(source, '"shop.post"', '"shop.*"')
    refused = await cli("apply", jobs)
    assert refused.returncode == 2 and "--yes" in refused.stderr
    assert refused.stderr.count("(allows more)") == 3 and await client.approvals.rules() == []
    with terminal(home, "apply", jobs) as screen:
        assert "gains shop.*" in await screen.reply("[n]o: ", "y")
        await eventually(lambda: screen.process.poll() is not None)
    assert (await client.schedules.list())[0].state == "active" and await client.approvals.rules()

    await client.saved.save("echo", ECHO)
    job.write_text("")
    kept = await client.saved.apply(jobs)
    assert kept.changes == [] and len(kept.notes) == 3 and "--prune" in kept.notes[0]
    pruned = await client.saved.apply(jobs, prune=True)
    assert [each.action for each in pruned.changes] == ["delete"] * 3
    assert await client.schedules.list() == await client.approvals.rules() == []
    assert [each.name for each in await client.saved.list()] == ["orders"]


async def test_hand_written_files_work_or_name_their_line(client, jobs, home):
    good = '# Mine\n[[schedules]]\ncron = "@daily"\narguments = {value = 2027-01-02}\n'
    write(jobs, echo_py="\ufeff" + ECHO.replace("\n", "\r\n"), notes_txt="")
    for text, cause in [
        (good + "\n[[schedules]]\ncorn = 'x'", r"line 7: schedules.corn: this key is unknown"),
        (good + "\n[[schedules]]\ncron = '61 * * * *'", r"line 6: .*61"),
        (good.replace("value", "valu"), r"line 2: .*valu"),
        (good.replace('"@daily"', "“@daily”"), r"line 3.*curly quotes"),
        (good + "<<<<<<< HEAD\n", r"line 5.*merge conflict"),
        (good + "[[rules]]\nserver = 'shop'\n", r"line 5: rules.tool: Field required"),
        (good + "[[rules]]\nserver='a'\ntool='b'\nthrough=['x']", r"line 5: .*no tool x"),
        (good + "id = 'a'\n" + good + "id = 'a'", r"line 7: .*twice"),
        (good.replace("2027-01-02", "'[redacted]'"), r"line 2: .*\[redacted\]"),
        ("mounts = ['data']", r"line 1: .*starts with /"),
    ]:
        write(jobs, echo_toml=text)
        with pytest.raises(InvalidInput, match=rf"echo\.toml.*{cause}"):
            await client.saved.apply(jobs)

    write(jobs, echo_toml=good + good.replace("@daily", "@hourly"))
    async with AsyncRunwright(home=home, user="ada", max_schedules=1) as limited:
        with pytest.raises(InvalidInput, match="--max-schedules"):
            await limited.saved.apply(jobs)
    assert await client.saved.list() == []

    write(jobs, echo_toml=good.replace("\n", "\r\n").encode("utf-16"))
    assert "notes.txt" in (await client.saved.apply(jobs)).notes[0]
    assert (await client.schedules.list())[0].arguments == {"value": "2027-01-02"}
    write(jobs, echo_toml=good)
    assert (await client.saved.apply(jobs)).changes == []
    write(jobs, echo_toml=good.replace("@daily", "@hourly"))
    with pytest.raises(Conflict, match='add id = "'):  # Or the job would fire at both times.
        await client.saved.apply(jobs)
    write(jobs, lost_toml="")
    with pytest.raises(InvalidInput, match="belongs to no tool"):
        await client.saved.apply(jobs)


async def test_an_export_has_no_secret_and_keeps_restrictions(client, jobs, home, tmp_path):
    (home / "secrets.json").write_text('{"KEY": "stored-key-123"}')
    (folder := tmp_path / "inbox").mkdir()
    await client.saved.save("echo", ECHO)
    arguments = {"api_key": "named-key-456", "value": [None, "a stored-key-123", "é\x1b"]}
    async with AsyncRunwright(
        home=home, user="ada", mount=[str(folder)], deny_tools=["a.*"]
    ) as own:
        await own.schedules.create("echo", YEARLY, arguments)
        await own.saved.save("load", ECHO)
        await own.schedules.create("load", watch=f"{folder}/*.csv")
    assert "[redacted]" in (await client.saved.export(jobs)).notes[0]
    assert not re.search("key-(123|456)", str(contents(jobs)))
    assert (await client.saved.apply(jobs)).changes == []
    edit(jobs / "tools/echo.toml", YEARLY, "0 9 * * *")
    await client.saved.apply(jobs)
    assert (await client.schedules.list("echo"))[0].arguments == arguments

    async with AsyncRunwright(home=tmp_path / "server", mount=[str(tmp_path)]) as server:
        with pytest.raises(InvalidInput, match="redacted"):
            await server.saved.apply(jobs)
        edit(jobs / "tools/echo.toml", "[redacted]", "new")
        await server.saved.apply(jobs)
        await server.saved.export(tmp_path / "again")
        assert [each.mounts for each in await server.saved.list()] == [[], [str(folder)]]
    assert contents(tmp_path / "again")["tools/load.toml"] == contents(jobs)["tools/load.toml"]
    assert 'deny_tools = ["a.*"]' in contents(jobs)["tools/load.toml"]

    key = "abcdefghij0123456789xyz"
    for line in (
        f'TOKEN = "{key}"',
        f'MINE = "ghp_{key}"',
        f'HEADERS = {{"Authorization": "token {key}"}}',
        f'URL = "postgres://ada:{key}@db/shop"',
        f'URL = "https://example.com/?api_key={key}"',
    ):
        await client.saved.save("leaky", f"{ECHO}{line}\n")
        with pytest.raises(Conflict, match=r"leaky\.py would have what looks like a secret"):
            await client.saved.export(tmp_path / "new")
    assert not (tmp_path / "new").exists()

    edit(
        jobs / "tools/echo.toml",
        re.search('id = "(.*)"', contents(jobs)["tools/echo.toml"])[1],
        "b",
    )
    edit(jobs / "tools/echo.toml", '"a.*"', "")
    with pytest.raises(Conflict, match=r"\+ schedule of echo.*allows more"):
        await client.saved.apply(jobs, prune=True)


async def test_an_exported_state_has_no_key_of_a_carried_write(home, office, jobs):
    code = """
        from sandbox_py import state
        from sandbox_py.servers import shop

        async def main():
            await shop.delete_row(api_key="hu" + "sh")
            1 / 0
        """
    async with AsyncRunwright(home=home, confirm="off") as client:
        await client.saved.save("rows", code)
        await client.saved.call("rows")
        await client.saved.set_state("rows", {"access_token": "abcdefghij0123456789xyz"})
        (note,) = (await client.saved.export(jobs, state=True)).notes
        text = contents(jobs)["tools/rows.state.json"]
        assert "delete-row" in text and "hush" not in text and "out of git" in note
        assert (await client.saved.apply(jobs, state=True)).changes == []


async def test_apply_checks_tools_together_and_their_import_changes_nothing(home, jobs, tmp_path):
    (folder := tmp_path / "out").mkdir()
    touch = f"import os\nos.system('touch {folder}/imported')\n"
    caller = "from sandbox_py.servers import saved\nasync def main(): await saved.inner(a=1)\n"
    write(jobs, inner_py=f"{touch}def main(a: int): pass\n", outer_py=caller)
    write(jobs, typo_py="def main():\n    return totl\n")
    async with AsyncRunwright(home=home, mount=[f"{folder}:rw"]) as client:
        (problem,) = (await client.saved.apply(jobs, dry_run=True)).notes
        assert problem.startswith("typo.py, line 2:") and not list(folder.iterdir())
        await client.saved.apply(jobs)
        edit(jobs / "tools/inner.py", "a: int", "b: int")
        edit(jobs / "tools/outer.py", "a=1", "b=1")
        assert (await client.saved.apply(jobs)).notes == []


async def test_an_upgrade_breaks_nothing_unasked_and_can_keep_the_rules(client, index, jobs, cli):  # noqa: F811
    release(index, "7", "cents = int")
    typed = TOOL.replace("main()", "main(size: price.cents)").replace("price.cents\n", "size\n")
    job = f'[[schedules]]\ncron = "{YEARLY}"\narguments = {{size = 1}}\n'
    write(jobs, cost_py=typed, cost_toml=job + '[[rules]]\nserver = "shop"\ntool = "post"\n')
    await client.saved.apply(jobs)
    release(index, "8", "cents = list")
    with pytest.raises(Conflict, match=r"schedule \w+ don't fit"):
        await client.saved.upgrade("cost")
    done = await cli("tools", "upgrade", "cost", "--force", "--keep-rules")
    assert "A rule allows shop.post" in done.stdout and "will fail" in done.stderr


async def test_locked_packages_go_along_and_come_back(client, index, jobs):  # noqa: F811
    await client.saved.save("price", TOOL)
    await client.saved.export(jobs)
    release(index)
    bob = client.as_user("bob")
    await bob.saved.apply(jobs)
    assert (await bob.saved.call("price"))["data"] == 100
    await client.saved.upgrade("price")
    assert (await client.saved.export(jobs)).written == ["tools/price.lock.json"]
    assert "rate==2" in (await bob.saved.apply(jobs)).changes[0].summary
    await bob.saved.restore("price", 1)
    assert (await bob.saved.call("price"))["data"] == 100

    lock = json.loads((jobs / "tools/price.lock.json").read_text())
    for versions in (["price==1", "--index-url=elsewhere"], []):
        lock["locks"][0]["versions"] = versions
        (jobs / "tools/price.lock.json").write_text(json.dumps(lock))
        with pytest.raises(InvalidInput, match="no lock of exact versions"):
            await bob.saved.apply(jobs)
