"""A job that posts each new order, and the two servers that it uses."""

import asyncio
import json
import sys

from tests.approvals.support import Shop, waiting
from tests.saved import support as saved
from tests.saved.soak import jobs
from tests.tools.support import entry, write_config

YEARLY = "0 0 1 1 *"
ORDERS = '''\
from sandbox_py import each
from sandbox_py.servers import mail, shop


async def announce(order: dict) -> None:
    await shop.post("#sales", f"{order['id']}: {order['total']} EUR")


async def main(box: str = "orders") -> int:
    """Post each new order."""
    found = await mail.inbox(box)
    return len(await each(found["data"]["messages"], announce, key=lambda order: order["id"]))
'''
MENDED = ORDERS.replace("order['total']", "order.get('amount') or order['total']")


class Office(Shop):
    """The shop, and an inbox whose messages are files."""

    def __init__(self, home):
        super().__init__(home)
        self.inbox = home / "in/orders"
        self.inbox.mkdir(parents=True)
        server = jobs.__file__.replace("jobs.py", "server.py")
        mail = entry([sys.executable, "-IS", server, "mail", home, 0])
        write_config(home, shop=self.entry, mail=mail)

    def receive(self, number, **fields):
        (self.inbox / str(number)).write_text(json.dumps({"id": number, **fields}))


async def start_job(client, office):
    """Saves and schedules `orders`, and fires it for one order, with a rule for its channel."""
    await client.saved.save("orders", ORDERS)
    schedule = await client.schedules.create("orders", YEARLY, {"box": "orders"}, timezone="UTC")
    office.receive(1, total=10)
    firing = asyncio.create_task(fire(client, schedule.schedule_id))
    (write,) = await waiting(client._app)
    await client.approvals.approve(write.id, fixed=["channel"])
    assert (await firing).status == "completed"
    return schedule.schedule_id


async def fire(client, schedule_id):
    return await saved.fire(client._app, schedule_id, client.user)
