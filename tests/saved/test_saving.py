"""Code becomes a typed tool, with versions, state and the least rights."""

import asyncio

import pytest

from runwright import InvalidInput, LimitExceeded, NotFound
from tests.approvals.support import answer, waiting
from tests.saved.support import ANNOUNCE, call, data, run, save
from tests.tools.support import write_config

pytestmark = pytest.mark.anyio

DOUBLE = 'def main(n: int) -> int:\n    """Twice a number."""\n    return 2 * n\n'


async def test_the_signature_gives_the_schema_and_the_types(app):
    saved = await save(
        app,
        "order",
        '''
        import dataclasses, datetime, decimal, enum
        from typing import Annotated, Literal

        class Size(enum.Enum):
            SMALL = "s"

        @dataclasses.dataclass
        class Line:
            item: str
            price: decimal.Decimal = decimal.Decimal(1)

        async def main(
            day: Annotated[datetime.date, "Of delivery"],
            lines: list[Line],
            size: Size | None = None,
            speed: Literal["slow", "fast"] = "slow",
            copies=1,
        ) -> list[str]:
            """Place an order."""
            return [day.strftime("%A"), str(sum(x.price for x in lines)), repr(size), speed]
        ''',
    )
    assert saved.signature == (
        "saved.order(day: str, lines: list[{'item': str, 'price?': str | float}], "
        "size: Literal['s'] | None = None, speed: Literal['slow', 'fast'] = 'slow', "
        "copies: int = 1) -> {'data': list[str]}"
    )
    tool = await app.saved.get("ada", "order")
    assert tool.description == "Place an order."
    assert tool.input_schema["properties"]["day"]["description"] == "Of delivery"
    given = {"day": "2026-11-02", "lines": [{"item": "a", "price": 0.1}, {"item": "b"}]}
    assert await data(app, "order", **given, size="s") == [
        "Monday",
        "1.1",
        "<Size.SMALL: 's'>",
        "slow",
    ]
    for wrong, cause in [
        ({"speed": "now"}, "speed"),
        ({"day": "Monday"}, "Bad argument day"),
        ({"colour": 1}, "colour"),
    ]:
        refused = await call(app, "order", **given | wrong)
        assert refused["error_code"] == "invalid_input" and cause in refused["error"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("x = 1", "no function main"),
        ("def main(:", "syntax error on line 1"),
        ("def main(): pass\nmain()", "Line 2 calls main"),
        ("import nowhere\ndef main(): pass", "dependencies = "),
        ("def main(*texts): pass", "can't be positional"),
        ("def main(file: bytes): pass", "The parameter file"),
        ("def main(x: 'Missing'): pass", "Missing"),
        ("from sandbox_py.servers import shop\nawait shop.look()\ndef main(): pass", "imported"),
        ("# /// script\n# dependencies = [\ndef main(): pass", "has no end"),
        ("# /// script\n# dependencies = ['./a.whl']\n# ///\ndef main(): pass", "not a package"),
        (
            "# /// script\n# [tool.runwright]\n# use = []\n# ///\ndef main(): pass",
            "Unknown setting",
        ),
        ("from sandbox_py import call_tool\ndef main(): call_tool('shp', 'a')", "mean 'shop'"),
    ],
)
async def test_bad_code_is_refused_with_its_cause(app, shop, code, cause):
    with pytest.raises(InvalidInput, match=cause):
        await save(app, "bad", code)
    assert await app.saved.latest("ada") == [] and not shop.calls("look")


async def test_an_example_must_succeed_and_gives_the_uses(app, shop):
    code = """
        from sandbox_py import call_tool

        async def main(tool: str, fail: bool = False):
            result = await call_tool("shop", tool, {"channel": "#a", "text": "real"})
            assert not fail, "as asked"
            return result["error"]
        """
    with pytest.raises(InvalidInput, match=r"(?s)nothing was saved.*as asked.*shop\.look"):
        await save(app, "relay", code, example={"tool": "look", "fail": True})
    assert await app.saved.latest("ada") == []

    assert (await save(app, "relay", code, example={"tool": "post"})).uses == ["shop.post"]
    assert shop.posts == []
    assert "may not call shop.delete-row" in await data(app, "relay", tool="delete-row")
    assert "may not call shop.delete_row" in await data(app, "relay", tool="delete_row")
    assert not shop.calls("delete-row")
    assert (await save(app, "relay", code, uses=["shop"])).uses == ["shop.*"]
    assert await data(app, "relay", tool="delete-row") is None and shop.calls("delete-row")


async def test_a_tool_gets_no_more_than_its_caller(app, make_app, shop):
    await save(app, "announce", ANNOUNCE)
    refusal = (await call(make_app(read_only=True), "announce"))["error"]
    assert "shop.post is refused by --read-only" in refusal
    denied = make_app(deny_tools="saved.announce")
    assert (await call(denied, "announce"))["error_code"] == "not_found"
    with pytest.raises(NotFound, match="refused by --deny-tools"):
        await denied.saved.start("ada", "announce", {})

    inner = "from sandbox_py import call_tool\nasync def main():\n"
    await save(
        app, "late", inner + "  return await call_tool('saved', 'lat' + 'er')", uses=["saved"]
    )
    await save(app, "later", inner + "  return (await call_tool('shop', 'look'))['error']")
    assert "late may not call shop.look" in (await data(app, "late"))["data"]
    assert not shop.posts and not shop.calls("look")


async def test_versions_stay_and_a_shown_file_saves_as_the_same(make_app, shop, database_url):
    app = make_app(database_url=database_url)
    await save(app, "double", DOUBLE, description='Says "twice"\n# ///', uses=["shop.look"])
    first = await app.saved.get("ada", "double")
    as_on_windows = "\ufeff" + first.code.replace("\n", "\r\n")
    assert (await save(app, "double", as_on_windows)).version == 1
    await save(app, "copy", first.code)
    copy = await app.saved.get("ada", "copy")
    assert (copy.description, copy.uses) == ('Says "twice"\n# ///', ["shop.look"])

    queued = make_app(database_url=database_url, serve_runs=False)
    run_id = await queued.saved.start("ada", "double", {"n": 2})
    assert (await save(app, "double", DOUBLE.replace("2 * n", "3 * n"))).version == 2
    assert (await app.runs.wait_or_cancel("ada", run_id)).data["result"] == 4
    assert await data(queued, "double", n=2) == 6
    assert await app.saved.get("ada", "double", 1) == first

    await app.saved.delete("ada", "double")
    assert (await call(queued, "double", n=2))["error_code"] == "not_found"
    assert (await save(app, "double", DOUBLE)).version == 3


async def test_it_is_found_and_called_like_any_tool_by_its_owner_alone(app, home, shop):
    toolbox = app.tools.for_user("ada")
    assert [each.name for each in await toolbox.servers()] == ["shop"]
    await save(app, "double-it", DOUBLE)
    assert (
        (await toolbox.search("twice a number")).tools[0].signature.startswith("saved.double_it(")
    )
    plan = "from sandbox_py.servers import saved\nreturn (await saved.double_it(21))['data']"
    assert (await app.sandbox.run_plan(plan, broker=app.broker("ada"))).result == 42

    assert "offers no tool" in (await app.sandbox.run_plan(plan, broker=app.broker("bob"))).error
    assert [each.name for each in await app.tools.for_user("bob").servers()] == ["shop"]
    with pytest.raises(NotFound):
        await app.saved.delete("bob", "double-it")

    write_config(home, saved=shop.entry)
    assert (await data(app, "look"))["tool"] == "look"
    assert (await call(app, "double-it", n=1))["error_code"] == "not_found"
    assert (await run(app, "double-it", n=1)).data["result"] == 2


async def test_tools_call_each_other_to_a_depth(make_app):
    app = make_app(max_saved_depth=3, max_parallel_code=1)
    code = """
        from sandbox_py.servers import saved

        async def main(n: int):
            inner = await saved.down(n - 1) if n else {"data": "bottom"}
            return inner["data"] or inner["error"]
        """
    await save(app, "down", code)
    assert await data(app, "down", n=2) == "bottom"
    assert "depth of 3 (--max-saved-depth)" in await data(app, "down", n=3)


async def test_state_is_kept_only_by_a_success(make_app):
    app = make_app(saved_state_limit=100)
    code = """
        from sandbox_py import state

        def main(key: str, size: int = 1, fail: bool = False):
            state[key] = "x" * size
            assert not fail
        """
    await save(app, "note", code, example={"key": "example"})
    await asyncio.gather(data(app, "note", key="a"), data(app, "note", key="b"))
    assert (await run(app, "note", key="run")).status == "completed"
    assert not (await call(app, "note", key="failed", fail=True))["successful"]
    assert (await run(app, "note", key="failed", fail=True)).status == "failed"
    assert "--saved-state-limit" in (await call(app, "note", key="large", size=100))["error"]
    assert await app.saved.state("ada", "note") == dict.fromkeys(["a", "b", "run"], "x")
    assert (
        await app.sandbox.run_plan(
            "from sandbox_py import state\nreturn state", broker=app.broker("ada")
        )
    ).result == {}


async def test_a_run_has_logs_a_result_files_and_a_time_limit(app):
    code = """
        # /// script
        # [tool.runwright]
        # timeout = 2
        # ///
        import pathlib, time

        def main(seconds: float = 0):
            print("working")
            time.sleep(seconds)
            pathlib.Path("out").mkdir()
            pathlib.Path("out/a.csv").write_text("é,1")
            pathlib.Path("b.bin").write_bytes(b"\\xff\\0")
            return {"rows": 1}
        """
    await save(app, "export", code)
    result = await run(app, "export")
    assert (result.data["result"], result.data["logs"]) == ({"rows": 1}, "working\n")
    paths = {each.node_id: each.path for each in result.artifacts}
    for name, content in {"out/a.csv": "é,1".encode(), "b.bin": b"\xff\0"}.items():
        with open(paths[f"file:{name}"], "rb") as file:
            assert file.read() == content and file.name.endswith(name[-4:])
    late = await run(app, "export", seconds=60)
    assert (late.error_code, late.data["logs"]) == ("timeout", "working\n")


async def test_limits_on_names_and_counts(make_app):
    app = make_app(max_saved_tools=1, max_saved_versions=1)
    await save(app, "a-b", DOUBLE)
    for name, error, cause in [
        ("../x", InvalidInput, "can't name a tool"),
        ("a_b", InvalidInput, "can't tell"),
        ("other", LimitExceeded, "--max-saved-tools"),
        ("a-b", LimitExceeded, "--max-saved-versions"),
    ]:
        with pytest.raises(error, match=cause):
            await save(app, name, DOUBLE + "# changed")


async def test_a_model_saves_only_what_a_person_has_seen(make_app, shop):
    app = make_app(confirm="writes")
    saving = asyncio.create_task(save(app, "announce", ANNOUNCE, by_model=True, example={}))
    (asked,) = await waiting(app)
    assert (asked.name, asked.arguments["code"]) == ("runwright.tool_save", ANNOUNCE)
    await answer(app, asked, approve=False, reason="Not yet")
    with pytest.raises(Exception, match="Not yet"):
        await saving
    assert await app.saved.latest("ada") == []

    saving = asyncio.create_task(save(app, "announce", ANNOUNCE, by_model=True, example={}))
    await answer(app, *await waiting(app))
    assert (await saving).example_result == 1 and not shop.posts


async def test_a_new_version_inherits_no_standing_approval(make_app, shop):
    app = make_app(confirm="writes")
    await save(app, "announce", ANNOUNCE)
    calling = asyncio.create_task(data(app, "announce"))
    (asked,) = await waiting(app)
    assert (asked.name, asked.within) == ("shop.post", "announce@1")
    await answer(app, asked, always=True)
    assert [await calling, await data(app, "announce")] == [1, 2]
    assert (await run(app, "announce")).data["result"] == 3

    await save(app, "announce", ANNOUNCE + "# changed")
    calling = asyncio.create_task(data(app, "announce"))
    (asked,) = await waiting(app)
    assert asked.within == "announce@2" and len(shop.posts) == 3
    await answer(app, asked)
    assert await calling == 4
