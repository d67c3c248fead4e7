"""A replay skips what is done, and gives the rest of the code none of that part's answers."""

import asyncio

import pytest

from tests.approvals.support import answer
from tests.saved.support import run, save
from tests.saved.test_once import is_suspended
from tests.support.api import Api, Handler
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

HEAD = """
import asyncio, urllib.request, uuid
from sandbox_py import call_tool, each, fetch, once
from sandbox_py.servers import shop

async def number():
    return (await fetch(URL)).text

async def send(_=None):
    await shop.post("#a", f"{await number()} {await once('id', lambda: uuid.uuid4().hex)}")

async def send_by_proxy(_):
    await shop.post("#a", f"{urllib.request.urlopen(URL).read().decode()} {_}")

async def send_later(item):
    await send()
"""
BODIES = {
    "items": "await each('a b'.split(), send)",
    "functions": "await each(['a'], send); await each(['a'], send_later)",
    "proxy": "await each('a b'.split(), send_by_proxy)",
    "tools": "for _ in 'ab': await call_tool('saved', 'inner', {})",
    "once": "await shop.post('#a', await once('n', number) + ' x'); await send()",
}


class Counting(Handler):
    def on_next(self):
        self.reply(200, str(len(self.server.seen)).encode())


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
async def test_a_read_or_a_value_of_once_belongs_to_its_part(make_app, shop, body):
    with Api(handler=Counting) as api:
        app = make_app(approval_hold=0, confirm="writes", allow_host=[api.host], replay_wait=0.05)
        head, uses = f"URL = '{api.url}/next'{HEAD}\nasync def main():\n", ["shop.post", api.url]
        await save(app, "inner", f"from sandbox_py import state\n{head}    await send()", uses=uses)
        await save(app, "job", f"{head}    {body}", uses=[*uses, "saved.inner"])
        ending = asyncio.create_task(run(app, "job"))

        async def approve_each_after_suspension():
            for asked in await app.approvals.pending("ada"):
                if await is_suspended(app, asked.run_id):
                    await answer(app, asked)
            return ending.done()

        await eventually(approve_each_after_suspension)
        assert (await ending).status == "completed"
    numbers, ids = zip(*map(str.split, shop.posts), strict=True)
    assert numbers == ("1", "2") and len(set(ids)) == 2
