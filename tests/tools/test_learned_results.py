"""Signatures show the shapes of real results, and nothing of their data."""

import asyncio
import json

import pytest
from sqlalchemy import delete, event, select

from runwright.app import App
from runwright.settings import load_settings
from runwright.store.tables.tools import result_shapes
from tests.approvals.support import answer, waiting
from tests.saved.support import save
from tests.saved.test_once import is_suspended
from tests.support.server import eventually, run_cli
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio

STATED = {"type": "object", "properties": {"n": {"type": "integer"}}}


class Upstream:
    """A server whose `raw` answers with what it is given."""

    def __init__(self, app):
        self.app, self.users = app, 0

    def new_user(self):
        self.users += 1
        self.box = self.app.tools.for_user(f"user{self.users}")

    async def learn(self, *results, **arguments):
        for data in results:
            text = data if isinstance(data, str) else json.dumps(data)
            reply = {"content": [{"type": "text", "text": text}]}
            assert (await self.box.call("up", "raw", {"result": reply, **arguments}))["successful"]
        return await self.shape()

    async def shape(self, tool="raw", **options):
        signature = (await self.box.search(tool, **options)).tools[0].signature
        return signature.partition(" -> {'data': ")[2].removesuffix("}  # learned")

    async def stored(self):
        return await self.app.db.read(lambda db: str(db.execute(select(result_shapes)).all()))


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    tools = ["raw", "fail", "post", {"name": "stated", "outputSchema": STATED}]
    vague = {"name": "vague", "outputSchema": {"type": "object"}}
    write_config(home, up=puppet(tools=[*tools, vague]))
    async with App(load_settings(home=home, confirm="off", tool_search="keyword")) as app:
        yield Upstream(app)


@pytest.fixture(autouse=True)
def searches_wait_for_what_is_learned(monkeypatch):
    monkeypatch.setattr("runwright.tools.learned.results.WAIT_SECONDS", 60)


@pytest.fixture
def up(shared):
    shared.new_user()
    return shared


async def test_a_shape_is_shown_to_its_user_in_every_process(up):
    rows = [
        {"id": 1, "price": 2, "zorp": None},
        {"id": 2, "price": 2.5, "zorp": "Secret", "tags": []},
    ]
    shape = "{'items': list[{'id': int, 'price': float, 'zorp': str | None, 'tags?': list[Any]}]}"
    assert await up.shape() == ""
    assert await up.learn({"items": rows}) == shape
    assert "Secret" not in await up.stored()
    home, user = up.app.settings.home, f"user{up.users}"
    listed = json.loads(run_cli(home, "tools", "list", "--json", user=user).stdout)["tools"]
    assert listed[0]["signature"] == f"up.raw(**more) -> {{'data': {shape}}}  # learned"
    up.new_user()
    assert await up.shape() == ""
    run_cli(home, "tools", "call", "up", "post", user=f"user{up.users}", confirm="off")
    assert await up.shape("post") == "{'tool': str, 'arguments': dict}"


@pytest.mark.parametrize(
    ("data", "shape"),
    [
        ({"alice": 3, "bob": 5}, "dict[str, int]"),
        ({"alice": {"age": 3}}, "dict[str, {'age': int}]"),
        ({"alice": 3, "bob": "away"}, "dict[str, int | str]"),
        ({"Alice Smith": 1, "ZoeLi": 2}, "dict[str, int]"),
        ({"general": [1], "random": [2], "alice_notes": [3]}, "dict[str, list[int]]"),
        ({"alice@example.com": True, "a.txt": False}, "dict[str, bool]"),
        ({"2026-01-02": 1.5, "U024BE7LH": 1, "user42": 2, "xKqPzR": 3}, "dict[str, float]"),
        ([{"alice": 1, "bob": 2}] * 3, "list[dict[str, int]]"),
        ({"total": 8, "alice": 3}, "{'total': int, str: int}"),
        ({"total": 8, "alice": ["x"]}, "{'total': int, str: list[str]}"),
        ({"name": "poll", "alice": 3, "bob": 5}, "{'name': str, str: int}"),
        ({"ok": True, "Alice": "x"}, "{'ok': bool, str: str}"),
        ({"ok": True, "general": {"name": "general"}}, "{'ok': bool, str: {'name': str}}"),
        ({"ok": True, "carol": 1}, "{'ok': bool, str: int}"),
        (
            {"id": 1, "alice_list": {"n": 1}, "bob_list": {"n": 2}},
            "{'id': int, str: dict[str, int]}",
        ),
        ({"width": 1, "height": 2}, "{'width': int, 'height': int}"),
        ({"id": 7, "alice": True}, "{'id': int, str: bool}"),
        ({"ok": True, "alice": {"age": 3}}, "{'ok': bool, str: {'age': int}}"),
        ([{"id": 1, "alice": 3}, {"id": 2, "bob": 5}], "list[{'id': int, str: int}]"),
        (
            [{"user": {"id": n, "flavour": "b"}} for n in "ab"],
            "list[{'user': {'id': str, 'flavour': str}}]",
        ),
        ({"id": "a", "flavour": "b", "grams": 3}, "{'id': str, 'flavour': str, 'grams': int}"),
        ({"nextPageToken": "a", "zebra_count": 1}, "{'nextPageToken': str, 'zebra_count': int}"),
        ("[1e999]", "list[Any | None]"),
        ("Some text", "str"),
    ],
)
async def test_keys_that_may_be_data_are_not_kept(up, data, shape):
    assert await up.learn(data, who=["Carol"]) == shape
    stored = (await up.stored()).lower()
    assert not [word for word in ("alice", "bob", "general", "carol", "u024") if word in stored]


async def test_it_follows_a_change_and_then_writes_nothing(up, clock):
    assert await up.learn({"id": 1, "name": "a"}) == "{'id': int, 'name': str}"
    assert await up.learn({"id": "1", "title": "a"}) == "{'id': str, 'title': str}"
    assert await up.learn({"id": "1"}, {"id": None}) == "{'id': str | None, 'title?': str}"
    assert await up.learn(*[[1], {"id": "1"}] * 3) == "list[int] | {'id': str}"

    statements = []

    def note(_connection, _cursor, statement, *_):
        statements.append(statement)

    event.listen(up.app.db.engine, "before_cursor_execute", note)
    await up.learn([2, 3], {"id": "2"}, [], {"id": "3"})
    event.remove(up.app.db.engine, "before_cursor_execute", note)
    assert [each.split()[0] for each in statements if "result_shapes" in each] == ["SELECT"]

    clock.advance(days=31)
    assert await up.learn([1]) == "list[int]"


async def test_a_result_counts_while_an_earlier_one_is_being_stored(up, monkeypatch):
    assert await up.learn({"id": 1}) == "{'id': int}"
    has_come, read = asyncio.Event(), up.app.db.read

    async def held_up(query, *arguments):
        if query.__name__ == "_learn":
            await has_come.wait()
        return await read(query, *arguments)

    monkeypatch.setattr(up.app.db, "read", held_up)
    for text in ("[1]", '{"id": 2}'):
        await up.box.call("up", "raw", {"result": {"content": [{"type": "text", "text": text}]}})
    has_come.set()
    assert await up.shape() == "{'id': int}"


async def test_a_huge_result_gives_a_small_shape(up):
    deep = {"id": 1}
    for _ in range(100):
        deep = {"child": deep}
    words = ["created", "updated", "first", "last", "min", "max", "total", "next", "old", "new"]
    wide = {f"{a}_{b}": 1 for a in words for b in words}
    huge = {"data": deep, "rows": [dict.fromkeys(wide, wide)] * 3, "ids": list(range(100_000))}
    summary = await up.learn(huge)
    assert summary.startswith("{'data': ") and len(summary) <= 800
    assert len(summary) < len(await up.shape(detail="full")) <= 6000
    assert len(await up.stored()) < 50_000


async def test_only_real_successes_teach_and_a_stated_shape_stays(up):
    for tool in ("fail", "stated", "vague"):
        await up.box.call("up", tool, {})
    assert [await up.shape(tool) for tool in ("fail", "stated", "vague")] == [
        "",
        "{'n?': int}}",
        "{'tool': str, 'arguments': dict}",
    ]


async def test_a_dry_run_teaches_nothing_and_a_shape_fails_no_code(shared):
    shared.box = shared.app.tools.for_user("ada")
    await shared.learn({"id": 1})
    code = (
        "from sandbox_py.servers import up\n"
        "async def main():\n"
        "    await up.post()\n"
        "async def unused():\n"
        "    return (await up.raw())['data']['new_field'].upper()\n"
    )
    await save(shared.app, "job", code)
    tested = await shared.app.saved.test("ada", "job")
    assert tested.success and len(tested.writes) == 1 and not tested.problems
    assert await shared.shape("post") == ""


async def test_a_replay_teaches_nothing(home, make_app):
    write_config(home, up=puppet(tools=["look", "post"]) | {"readOnlyTools": ["look"]})
    code = "from sandbox_py.servers import up\nasync def main():\n"
    code += "    await up.look()\n    await up.post()\n"
    first = make_app(confirm="writes", max_waiting_runs=0, tool_search="keyword")
    await save(first, "job", code)
    run_id = await first.saved.start("ada", "job", {})
    asked = await waiting(first)
    await eventually(lambda: is_suspended(first, run_id))
    await first.aclose()

    up = Upstream(app := make_app(confirm="writes", tool_search="keyword"))
    up.box = app.tools.for_user("ada")
    assert await up.shape("look", server="up")
    await app.db.write(lambda db: db.execute(delete(result_shapes)))
    await answer(app, *asked)
    assert await app.runs.wait("ada", run_id) == "completed"
    assert await up.shape("post", server="up") and not await up.shape("look", server="up")


async def test_each_database_keeps_the_latest_shape(database_url, toolbox):
    servers = {"up": puppet(tools=["raw"])}
    first, second = (toolbox(servers, database_url=database_url) for _ in range(2))
    for box, key in [(first, "name"), (second, "title"), (first, "name")]:
        await box.search("raw")
        await box.call("up", "raw", {"result": {"structuredContent": {key: "a"}}})
        await box.search("raw")
        [tool] = (await second.search("raw")).tools
        assert tool.signature.endswith(f"{{'{key}': str}}}}  # learned")
