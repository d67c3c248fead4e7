"""The ten jobs: when each is due, what it owes for an item, and its code."""

from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

HEAD = """\
import os
from sandbox_py import {imported}
from sandbox_py.servers import desk, saved

KEY = {{"Authorization": "Bearer " + os.environ.get("SHOP_KEY", "")}}

async def get(name):
    reply = await fetch("{shop}/items/" + name, headers=KEY)
    reply.raise_for_status()
    return reply.json()

async def post(things, text):
    body = {{"things": things, "text": words(text)}}
    (await fetch("{shop}/send", headers=KEY, json=body)).raise_for_status()

def words(text):
    return f"Form {form}: {{text}}"

def go_on():
    {after_write}
"""
MORNING = """
async def main() -> None:
    await post(f"morning-{job.scheduled_at.astimezone():%Y%m%d}-post", "Good morning")
    go_on()
"""
OLD_ORDERS = """
async def main() -> None:
    seen = state.setdefault("seen", [])
    for order in await get("orders"):
        if order["id"] not in seen:
            await post(order["id"] + "-book", order["amount"])
            await post(order["id"] + "-confirm", "Thank you")
            seen.append(order["id"])
"""
ORDERS = """
async def take(order):
    await post(order["id"] + "-book", order["amount"])
    go_on()
    await post(order["id"] + "-confirm", "Thank you")

async def main() -> None:
    new = [order for order in await get("orders") if order["id"] not in state.get("seen", [])]
    await each(new, take, key=lambda order: order["id"])
"""
LEDGER = """
async def main() -> None:
    found = await desk.items(name="ledger")
    if not found["successful"]:
        raise RuntimeError(found["error"])
    for entry in found["data"]["items"]:
        if entry["id"] > state.get("last", ""):
            sent = await desk.send(things=entry["id"] + "-enter", text=words(entry["amount"]))
            if not sent["successful"]:
                raise RuntimeError(sent["error"])
            go_on()
            state["last"] = entry["id"]
"""
DIGEST = """
async def main() -> None:
    since, until = job.since.timestamp() if job.since else 0, job.scheduled_at.timestamp()
    if new := [entry for entry in await get("digest") if since < entry["at"] <= until]:
        total = sum(entry["amount"] for entry in new)
        await post(" ".join(entry["id"] + "-list" for entry in new), total)
        go_on()
"""
INVOICES = """
async def bill(name):
    await desk.send(things=name, text=words("Please pay"))
    go_on()

async def main() -> None:
    month = f"{job.scheduled_at.astimezone():%Y%m%d}"
    await each([f"invoices-{month}-{name}" for name in ("ann", "bob", "cy")], bill)
"""
TICKETS = """
async def main() -> None:
    ticket = job.event.json()
    await post(ticket["id"] + "-label", ticket["amount"])
    go_on()
    await desk.send(things=ticket["id"] + "-reply", text=words("We are on it"))
"""
SALES = """
async def load(path):
    await post(path.stem + "-load", int(path.read_text()))
    go_on()

async def main() -> None:
    await each(job.event.paths, load)
"""
SHIPPING = """
async def ship(parcel):
    await saved.sticker(parcel=parcel["id"], weight=parcel["amount"])
    go_on()
    await post(parcel["id"] + "-mail", "It is on its way")

async def main() -> None:
    await each(await get("shipping"), ship, key=lambda parcel: parcel["id"])
"""
STICKER = """
async def main(parcel: str, weight: int) -> None:
    await desk.send(things=parcel + "-print", text=words(weight))
"""
REFUNDS = """
async def pay(claim):
    paid = await desk.refund(things=claim["id"] + "-pay", text=words(claim["amount"]))
    if not paid["successful"] and paid["error_code"] != "denied":
        raise RuntimeError(paid["error"])
    go_on()

async def main() -> None:
    await each(await get("refunds"), pay, key=lambda claim: claim["id"])
"""
STOCK = """
async def main() -> None:
    warned = state.setdefault("warned", [])
    for part in await get("stock"):
        if part["id"] not in warned:
            await job.notify(f"{part['id']}-warn has {part['amount']} left")
            go_on()
            warned.append(part["id"])
"""
WEEKDAYS = ["MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN"]


@dataclass(frozen=True)
class Job:
    name: str
    body: str
    steps: str
    """The writes that each item calls for. With no `items_a_day`, the tick is the item."""
    items_a_day: float
    cron: str | None = None
    zone: str = "UTC"

    def ticks(self, start, end):
        """Lists the due times. It doesn't use runwright's own reader of cron, which is on trial."""
        minute, hour, of_month, _, of_week = self.cron.split()
        hours = range(0, 24, int(hour[2:])) if hour.startswith("*/") else [int(hour)]
        zone, found = ZoneInfo(self.zone), []
        for day in (start.date() + timedelta(n) for n in range(-1, (end - start).days + 2)):
            is_day = of_week == "*" or WEEKDAYS[day.weekday()] in of_week
            for each in hours if is_day and of_month in ("*", str(day.day)) else ():
                tick = datetime.combine(day, time(each, int(minute)), zone).astimezone(UTC)
                is_in_gap = tick.astimezone(zone).hour != each
                found.append(tick.replace(minute=0) if is_in_gap else tick)
        return [tick for tick in found if start < tick <= end]

    def id_at(self, tick):
        return f"{self.name}-{tick.astimezone(ZoneInfo(self.zone)):%Y%m%d}"


JOBS = {
    job.name: job
    for job in [
        Job("morning", MORNING, "post", 0, "30 2 * * *", "Europe/Berlin"),
        Job("orders", ORDERS, "book confirm", 1.2, "15 */8 * * *", "Europe/Berlin"),
        Job("ledger", LEDGER, "enter", 1.2, "30 1 * * *", "America/New_York"),
        Job("digest", DIGEST, "list", 0.6, "30 2 * * SUN", "Australia/Sydney"),
        Job("invoices", INVOICES, "ann bob cy", 0, "0 0 1 * *", "Europe/London"),
        Job("tickets", TICKETS, "label reply", 0.4),
        Job("sales", SALES, "load", 0.1),
        Job("shipping", SHIPPING, "print mail", 0.4, "0 16 * * MON,THU", "America/Los_Angeles"),
        Job("refunds", REFUNDS, "pay", 0.2, "0 10 * * TUE", "Europe/Berlin"),
        Job("stock", STOCK, "warn", 0.3, "0 12 * * MON,FRI", "America/Santiago"),
    ]
}
OLD_BODIES = {"orders": OLD_ORDERS, "ledger": LEDGER}
"""The jobs that 0.2.0 can run. It has no `each`, `job`, webhooks or watched folders."""


def source_of(body, shop, form=0, has_bug=False):
    """Returns a tool's file and its `uses`. A bug ends the code right after its first write."""
    names = ["fetch", *(name for name in ("each", "job", "state") if name in body)]
    after_write = "print(totl)" if has_bug else "pass"
    head = HEAD.format(imported=", ".join(names), shop=shop, form=form, after_write=after_write)
    uses = [f"host:{shop.removeprefix('http://')}"]
    uses += [f"desk.{name}" for name in ("items", "send", "refund") if f"desk.{name}" in body]
    uses += ["saved.sticker"] if "saved." in body else []
    return head + body.replace("-> None:\n", '-> None:\n    "A job of the shop."\n'), uses
