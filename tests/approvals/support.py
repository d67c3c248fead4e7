"""A shop whose calls are logged, and short ways to play the person."""

import asyncio
import textwrap

from runwright import Decision
from runwright.work import TICK_SECONDS
from tests.support.server import eventually
from tests.support.timing import runwright_with, skip_ahead
from tests.tools.support import journaled, puppet, write_config

POST_SCHEMA = {
    "type": "object",
    "properties": {"channel": {"type": "string"}, "text": {"type": "string"}},
    "required": ["channel", "text"],
}
TOOLS = [
    {"name": "post", "inputSchema": POST_SCHEMA},
    {"name": "look", "annotations": {"readOnlyHint": True}},
    "delete-row",
    "sleep",
    "die",
]
GATHERING = runwright_with({"runwright.gate.approvals.service:QUIET_SECONDS": 0.6})
"""A runwright that makes one question of calls that were made together, also after a stall."""


class Shop:
    def __init__(self, home, **keys):
        self.log = home / "shop.log"
        self.entry = puppet(tools=TOOLS, journal=self.log, page_size=10)
        write_config(home, shop=self.entry | keys)

    def calls(self, tool):
        sent = (event["params"] for event in journaled(self.log, "tools/call"))
        return [each.get("arguments", {}) for each in sent if each["name"] == tool]

    @property
    def posts(self):
        return [each["text"] for each in self.calls("post")]


def call(app, tool="post", user="ada", **arguments):
    arguments = arguments or {"channel": "#a", "text": "hi"}
    return asyncio.create_task(app.tools.for_user(user).call("shop", tool, arguments))


def post(text, channel="#a"):
    """An expression for guest code."""
    return f"call_tool('shop', 'post', {{'channel': {channel!r}, 'text': {text!r}}})"


def source(code):
    return "import asyncio\nfrom sandbox_py import call_tool, once\n" + textwrap.dedent(code)


def start_plan(app, code, user="ada", **options):
    plan = app.sandbox.run_plan(source(code), broker=app.broker(user), **options)
    return asyncio.create_task(plan)


async def waiting(app, count=1, user="ada"):
    """The pending approvals, once there are exactly that many."""
    async with asyncio.timeout(60):
        async for _ in app.approvals.changes(user, every=0.1):
            if len(pending := await app.approvals.pending(user)) == count:
                break
    return pending


async def outwait(app, approval, seconds):
    """Lets the seconds pass while a call waits in this app, and lets time limits notice that."""
    await eventually(lambda: app.tools.is_asking(approval))
    skip_ahead(seconds)
    await asyncio.sleep(1.2 * TICK_SECONDS)


async def answer(app, *approvals, user="ada", **decision):
    ids = [each.id for each in approvals]
    return await app.approvals.answer(user, ids, Decision(**decision), "test")
