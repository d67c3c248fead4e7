"""A job sends each thing once, also when answers and items come in an awkward order."""

import asyncio

import pytest

from tests.approvals.support import answer, waiting
from tests.saved.support import data, run, save
from tests.saved.test_once import LOSES_ITS_ANSWER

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
