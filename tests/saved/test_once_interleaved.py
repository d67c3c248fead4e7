"""A job sends each thing once, also when answers and items come in an awkward order."""

import asyncio

import pytest

from tests.approvals.support import answer, waiting
from tests.saved.support import call, data, run, save
from tests.saved.test_once import HEAD, INBOX, LOSES_ITS_ANSWER

pytestmark = pytest.mark.anyio


@pytest.fixture
def app(make_app, shop):
    return make_app(replay_wait=0.05)


async def test_a_write_that_is_said_to_have_arrived_during_its_run_stays_carried(make_app, shop):
    app = make_app(confirm_tools="shop.post")
    await save(app, "inbox", LOSES_ITS_ANSWER)
    ending = asyncio.create_task(run(app, "inbox", names=["b", "c"]))
    whether_arrived, post = await waiting(app, 2)
    await answer(app, whether_arrived, skip=True)
    await answer(app, post)
    assert (await ending).data["result"] == ["unknown", "ok"]
    assert await data(app, "inbox", names=["b", "c"]) == ["ok"]
    assert len(shop.calls("die")) == 1


async def test_a_write_stays_carried_if_its_repeat_is_denied(app, shop):
    await save(app, "inbox", INBOX)
    await call(app, "inbox", names=["a", "x"], fails_at="x", words=" at 9")
    for words, decisions in [(" at 10", [{}, {"approve": False}]), (" at 11", [{"skip": True}])]:
        ending = asyncio.create_task(data(app, "inbox", names=["d", "a"], words=words))
        for decision in decisions:
            await answer(app, *await waiting(app), **decision)
        await ending
    assert shop.posts == ["a at 9", "d at 10"]


async def test_one_functions_success_hides_no_other_functions_failure(app, shop):
    code = """
async def main(is_mended: bool):
    'Go.'
    async def load(name):
        await shop.post("#a", f"load {name}")
        assert is_mended
    async def archive(name):
        await call_tool("shop", "delete-row")
    await each(["1"], load)
    await each(["1"], archive)
"""
    await save(app, "steps", HEAD + code)
    assert "1 item failed" in (await call(app, "steps", is_mended=False))["error"]
    await data(app, "steps", is_mended=True)
    assert shop.posts == ["load 1"] and len(shop.calls("delete-row")) == 1


async def test_a_write_beside_an_item_is_not_settled_with_it(app, shop):
    code = """
async def main(is_mended: bool):
    'Go.'
    begun, posted = asyncio.Event(), asyncio.Event()
    async def handle(name):
        begun.set()
        await posted.wait()
    async def report():
        await (asyncio.sleep(0) if is_mended else begun.wait())
        await shop.post("#a", "report")
        posted.set()
    await asyncio.gather(each(["1"], handle), report())
    assert is_mended
"""
    await save(app, "both", HEAD + code)
    await call(app, "both", is_mended=False)
    await data(app, "both", is_mended=True)
    assert shop.posts == ["report"]
