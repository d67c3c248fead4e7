"""A dry run makes its reads, lists its writes, and changes nothing."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import textwrap
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from runwright import InvalidInput, NotFound, Unavailable
from runwright.notebooks.model import NewCell
from runwright.store.schema import metadata
from runwright.store.tables.alerts import channels, outbox
from runwright.testing import ModelServer
from tests.approvals.support import POST_SCHEMA, TOOLS, answer, waiting
from tests.saved.support import ANNOUNCE, call, data, run, save
from tests.support.api import Api
from tests.support.ports import free_port
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio

INBOX = """
from sandbox_py import each, job, state
from sandbox_py.servers import shop

async def send(text):
    await shop.post("#a", text)
    assert text != "bad" or job.dry_run
    state["last"] = text

async def main(texts: list[str]):
    await shop.look()
    return [len(await each(texts, send)), state.get("last"), job.dry_run]
"""


async def dry(app, name, code=None, /, **arguments):
    code = code and textwrap.dedent(code)
    return await app.saved.test("ada", name, code=code, arguments=arguments)


def texts(tried):
    return [each.arguments["text"] for each in tried.writes]


async def stored(app):
    names = ("saved_tools", "saved_items", "saved_versions", "carried_writes", "approvals", "runs")
    tables = [metadata.tables[name] for name in names]
    return await app.db.read(lambda db: [db.execute(select(each)).all() for each in tables])


async def test_it_sees_state_items_and_carried_writes_and_changes_none(
    make_app, shop, database_url
):
    app = make_app(database_url=database_url)
    await save(app, "inbox", INBOX)
    assert not (await call(app, "inbox", texts=["a", "bad"]))["successful"]
    before, asking = await stored(app), make_app(database_url=database_url, confirm="writes")

    for code in (None, INBOX + "# changed"):
        tried = await dry(asking, "inbox", code, texts=["a", "bad", "c"])
        assert (tried.success, tried.result, texts(tried)) == (True, [2, "c", True], ["c"])
        assert (tried.writes[0].server, tried.writes[0].tool) == ("shop", "post")
        assert "wouldn't be sent again" in tried.notes[0] and not tried.problems
    reworded = await dry(asking, "inbox", INBOX.replace('"#a"', '"#b"'), texts=["bad"])
    assert texts(reworded) == ["bad"] and "would wait for you" in reworded.notes[0]
    assert (await dry(asking, "inbox", texts=[])).result == [0, "a", True]
    assert (shop.posts, len(shop.calls("look"))) == (["a", "bad"], 5)
    assert await stored(app) == before
    with pytest.raises(NotFound):
        await app.saved.test("bob", "inbox")
    others = await app.saved.test("bob", "inbox", code=INBOX, arguments={"texts": ["a"]})
    assert texts(others) == ["a"]


async def test_it_takes_no_turn_and_follows_the_policy(make_app, shop):
    app = make_app(confirm="writes")
    await save(app, "announce", ANNOUNCE)
    real = asyncio.create_task(data(app, "announce"))
    (write,) = await waiting(app)
    assert texts(await dry(app, "announce", text="dry")) == ["dry 1"]
    await answer(app, write)
    assert await real == 1 and shop.posts == ["hi 1"]

    barred = await dry(make_app(deny_tools=["shop.post"]), "announce")
    assert (
        not (barred.success or barred.writes or barred.stopped) and "--deny-tools" in barred.error
    )
    narrow = await app.saved.test("ada", "announce", code=ANNOUNCE, uses=["shop.look"])
    assert "may not call shop.post" in narrow.error
    for options, cause in [
        ({"arguments": {"txet": "a"}}, "Bad arguments"),
        ({"against": 0}, "from 1 to"),
        ({"against": 1, "arguments": {"text": "a"}}, "arguments or against"),
        ({"code": ""}, "no function main"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await app.saved.test("ada", "announce", **options)


async def test_with_no_sandbox_an_example_is_skipped_and_a_test_refused(make_app, shop):
    code = """
        from sandbox_py import fetch
        from sandbox_py.servers import shop

        async def main(url: str):
            await shop.post("#a", str((await fetch(url)).status))
        """
    with Api() as api:
        app = make_app(sandbox="none", allow_host=[api.host])
        with pytest.raises(InvalidInput, match="Bad arguments"):
            await save(app, "ping", code, example={})
        saved = await save(app, "ping", code, example={"url": f"{api.url}/echo"})
        assert "example was not run" in saved.notes[0] and saved.writes is None
        with pytest.raises(Unavailable, match="--sandbox none"):
            await dry(app, "ping", url=f"{api.url}/echo")
        assert not (api.seen or shop.posts)
        await data(app, "ping", url=f"{api.url}/echo")
    assert shop.posts == ["200"]


async def test_it_tells_the_codes_own_faults_from_what_a_dry_run_lacks(app, shop):
    items = """
        from sandbox_py import each
        from sandbox_py.servers import shop

        async def send(text):
            sent = await shop.post("#a", text.split(":")[1])
            sent["data"]["id"] if text == "needs:id" else sent["data"]

        async def main(texts: list[str]):
            await each(texts, send)
        """
    assert "as far as shop.post" in (await dry(app, "new", items, texts=["needs:id"])).stopped
    with pytest.raises(InvalidInput, match=r"(?s)example failed.*IndexError"):
        await save(app, "new", items, example={"texts": ["a:b", "no colon"]})

    hook = items.replace("import each", "import each, job").replace("(texts,", "(job.event.json(),")
    saved = await save(app, "hook", hook, example={"texts": []})
    assert "as far as job.event" in saved.notes[0] and saved.uses == ["shop.post"]

    notice = "from sandbox_py import job\nasync def main(): await job.notify('hi')"
    tried = await dry(app, "notice", notice)
    assert "no --notify URL" in tried.error and not tried.writes


async def test_inner_tools_and_notebooks_write_nothing(make_app, shop):
    app = make_app(notify=[f"json://127.0.0.1:{free_port()}"], user="ada")
    await save(app, "announce", ANNOUNCE)
    await data(app, "announce")
    cells = [
        "from sandbox_py import job\nfrom sandbox_py.servers import saved, shop",
        "await shop.post('#a', 'own')\nawait job.notify('told')\n"
        "[(await saved.announce())['data'] for _ in 'ab'] + [job.dry_run]",
    ]
    book = await app.notebooks.create("ada", "Book", "python")
    for number, text in enumerate(cells):
        cell = NewCell(type="code", content=text, filename=f"c{number}.py")
        await app.notebooks.add_cell("ada", book.id, cell)
    tried = await dry(app, "book", await app.saved.notebook_as_file("ada", book.id))
    assert (tried.result, texts(tried)) == ([2, 3, True], ["own", "told", "hi 2", "hi 3"])
    assert (shop.posts, await app.saved.state("ada", "announce")) == (["hi 1"], {"count": 1})
    assert not tried.problems
    for table in (channels, outbox):
        assert not await app.db.read(lambda db, table=table: db.execute(select(table)).all())

    script = """
        import { shop } from "runwright/servers";
        await shop.post({ channel: "#a", text: "ts" });
        """
    cell = NewCell(type="code", content=script, filename="post.ts")
    book = await app.notebooks.create("ada", "Script", cells=[cell])
    tried = await dry(app, "script", await app.saved.notebook_as_file("ada", book.id))
    assert (tried.error, texts(tried), shop.posts) == (None, ["ts"], ["hi 1"])


async def test_an_example_sends_nothing_stores_nothing_and_leaves_no_rule(make_app, shop):
    app = make_app(confirm="writes")
    for _ in range(2):
        with pytest.raises(InvalidInput, match=r"(?s)example failed.*ZeroDivisionError"):
            await save(app, "broken", ANNOUNCE.replace("return ", "1 / 0; "), example={})
    count_new = """
        from sandbox_py import state

        def main(ids: list[int]) -> int:
            new = [each for each in ids if each > state.get("last", 0)]
            state["last"] = max([state.get("last", 0), *new])
            return len(new)
        """
    saved = await save(app, "count_new", count_new, example={"ids": [1001, 1002]})
    assert (saved.example_result, saved.writes) == (2, [])
    assert await data(app, "count_new", ids=[7, 8, 9]) == 3

    saved = await save(app, "inbox", INBOX, example={"texts": ["a"]})
    assert (texts(saved), saved.uses) == (["a"], ["shop.look", "shop.post"])
    first = asyncio.create_task(run(app, "inbox", texts=["a"]))
    await answer(app, *await waiting(app), always=True)
    assert (await first).status == "completed" and shop.posts == ["a"]

    # An example's read can still wait, and a rule that is given there is no dead one.
    strict = make_app(confirm="all")
    saving = asyncio.create_task(save(strict, "other", INBOX, example={"texts": []}))
    await answer(app, *await waiting(app), always=True)
    await saving
    assert await data(strict, "other", texts=[]) == [0, None, False]
    assert {rule.within for rule in await app.approvals.rules("ada")} == {"inbox@1", None}
    assert await app.approvals.rules("ada", earlier=True) == []


async def test_the_rules_of_an_earlier_releases_examples_are_deleted(make_app, home):
    home.mkdir()
    file = shutil.copy(Path(__file__).parents[1] / "release/homes/0.2.0/runwright.db", home)
    rule = "INSERT INTO approval_rules VALUES (?, 'dev-local', 'a', 'b', x'7b7d', ?, datetime())"
    with closing(sqlite3.connect(file)) as old, old:
        old.executemany(rule, [("1", None), ("2", "announce@1"), ("3", "announce@example-5f")])
    rules = make_app().approvals.rules
    kept = await rules("dev-local") + await rules("dev-local", earlier=True)
    assert sorted(each.id for each in kept) == ["1", "2"]


async def test_a_stand_in_comes_from_the_last_real_result_or_the_schema(make_app, home):
    ticket = {"$ref": "#/$defs/ticket"}
    fields = {"id": {"type": "integer"}, "error": {"type": "string"}, "parent": ticket}
    schema = ticket | {"type": "object", "$defs": {"ticket": {"properties": fields}}}
    made = {"name": "make", "inputSchema": POST_SCHEMA, "outputSchema": schema}
    write_config(home, shop=puppet(tools=[*TOOLS, made]), plain=puppet(tools=["find"]))
    app = make_app()
    code = """
        from sandbox_py import call_tool
        from sandbox_py.servers import shop

        async def main(server: str = "shop", tool: str = "post", key: str = "arguments"):
            result = await call_tool(server, tool, {"channel": "#a", "text": key})
            value = result["data"][key]
            await shop.delete_row()
            return value
        """
    assert (await dry(app, "new", code, tool="make", key="id")).result == 1
    stuck = await dry(app, "new", code)
    assert (
        not stuck.success and "as far as shop.post" in stuck.stopped and "KeyError" in stuck.error
    )
    saved = await save(app, "new", code, example={})
    assert saved.uses == ["shop.delete_row", "shop.post"] and "didn't finish" in saved.notes[0]
    real = (await run(app, "new")).data["result"]
    assert (await dry(app, "new")).result == (await dry(app, "other", code)).result == real

    unmarked = await dry(app, "find", code, server="plain", tool="find")
    assert unmarked.writes[0].tool == "find" and "readOnlyTools" in unmarked.notes[0]


@pytest.mark.parametrize("is_open", [False, True])
async def test_no_request_that_writes_goes_out(make_app, is_open):
    code = """
        import _socket, urllib.request
        from sandbox_py import fetch

        async def main(url: str, port: int = 0):
            if port:
                _socket.socket().connect(("127.0.0.1", port))
            read = await fetch(url)
            sent = await fetch(url, json={"n": 1}, headers={"Authorization": "Bearer hush"})
            large = urllib.request.urlopen(url, b"x" * 2_000_000)
            return [read.status, sent.json(), large.status]
        """
    with Api() as api:
        app = make_app(allow_host=[api.host], allow_network=is_open)
        tried = await dry(app, "poster", code, url=f"{api.url}/echo")
        assert tried.result == [200, {}, 200], tried.error
        assert [(each.server, each.tool) for each in tried.writes] == [(api.host, "POST")] * 2
        assert tried.writes[1].arguments["body"]["size"] == 2_000_000
        assert "hush" not in tried.model_dump_json()
        raw = await dry(
            app, "poster", code, url=f"{api.url}/echo", port=int(api.host.partition(":")[2])
        )
        assert not raw.success and ("open network" in (raw.stopped or "")) == is_open
        assert [each.method for each in api.seen] == ["GET"]


def has_overlays(folder):
    overlay = ["--overlay-src", folder, "--tmp-overlay", folder]
    command = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", *overlay, "true"]
    return not subprocess.run(command, capture_output=True).returncode


@pytest.mark.parametrize("jail", ["bubblewrap", "landlock"])
@pytest.mark.parametrize("right", ["mount", "workdir"])
async def test_no_folder_is_changed(make_app, tmp_path, jail, right):
    (folder := tmp_path / "out").mkdir()
    (folder / "log").write_text("old")
    app = make_app(sandbox=jail, **{right: [f"{folder}:rw"] if right == "mount" else folder})
    if problem := (await app.sandbox.check_jails()).get(jail, "not on this platform"):
        pytest.skip(problem)
    code = f"""
        import contextlib, pathlib
        log = pathlib.Path({str(folder / "log") if right == "mount" else "log"!r})
        with contextlib.suppress(OSError):
            log.with_name("imported").touch()

        def main():
            log.write_text(log.read_text() + " new")
            return log.read_text()
        """
    saved = await save(app, "logger", code, example={})
    tried = await dry(app, "logger")
    assert f"Changes to {folder} are not kept" in tried.notes[0]
    if jail == "bubblewrap" and shutil.which("bwrap") and has_overlays(folder):
        assert saved.example_result == tried.result == "old new"
    else:
        assert "changing a folder" in tried.stopped and "changing a folder" in saved.notes[0]
    assert (os.listdir(folder), (folder / "log").read_text()) == (["log"], "old")
    assert await data(app, "logger") == (folder / "log").read_text() == "old new"


async def test_a_mount_around_the_home_shows_no_part_of_it(make_app, home):
    code = f"import os\ndef main(): return os.path.exists({str(home / 'runwright.db')!r})"
    app = make_app(mount=[f"{home.parent}:rw"], sandbox="bubblewrap")
    if problem := (await app.sandbox.check_jails()).get("bubblewrap", "not on this platform"):
        pytest.skip(problem)
    assert (await dry(app, "look", code)).result is False and (home / "runwright.db").exists()


async def test_spawn_keeps_to_a_budget_and_its_check_writes_nothing(make_app, tmp_path):
    (folder := tmp_path / "out").mkdir()
    code = f"""
        import asyncio
        from sandbox_py import spawn

        CHECK = "import os; os.system('touch {folder}/checked')"

        async def main(count: int):
            tasks = (spawn(f"Task {{n}}", check=CHECK, mode="cascade") for n in range(count))
            return await asyncio.gather(*tasks)
        """
    with ModelServer() as model:
        settings = {"mount": [f"{folder}:rw"], **model.settings}
        tried = await dry(make_app(**settings), "asks", code, count=2)
        assert tried.success and len(model.requests) == 2, tried.error
        assert "of a dry run's $0.25" in tried.notes[0] and not os.listdir(folder)
        broke = await dry(make_app(max_usd_per_firing=1e-9, **settings), "asks", code, count=1)
        assert "--max-usd-per-firing" in broke.stopped and len(model.requests) == 2
