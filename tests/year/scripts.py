"""The ten jobs as a careful person would write them without runwright: `scripts.py HOME JOB TICK`.

Each keeps what it has sent in a file, which it replaces atomically after every single write. It
sends nothing unless that file can be written, tries a failed request three times, and goes on
after a bad item. When a write gets no reply, it must guess, and prefers a repeat to a loss.
"""

import json
import os
import sys
from datetime import datetime
from http.client import HTTPConnection
from pathlib import Path
from zoneinfo import ZoneInfo

HOME, JOB, TICK = Path(sys.argv[1]), sys.argv[2], datetime.fromisoformat(sys.argv[3])
SETTINGS = json.loads(os.environ["SETTINGS"])
FILE = HOME / f"{JOB}.json"
state = json.loads(FILE.read_text()) if FILE.exists() else {"sent": [], "since": 0}
errors = []


def store():
    with open(draft := FILE.with_suffix(".new"), "w") as file:
        json.dump(state, file)
        file.flush()
        os.fsync(file)
    draft.replace(FILE)


def request(path, body=None):
    if JOB in SETTINGS["barred"]:
        raise PermissionError("a setting doesn't allow this")
    for _ in range(3):  # A real script would pause between these.
        shop = HTTPConnection(SETTINGS["shop"])
        try:
            key = {"Authorization": f"Bearer {SETTINGS['key']}"}
            shop.request("POST", path, json.dumps(body or {}), key)
            if (reply := shop.getresponse()).status == 200:
                return json.load(reply)
            problem = f"HTTP {reply.status}"
        except OSError as error:
            problem = repr(error)
    raise ConnectionError(problem)


def send(things, text):
    if things not in state["sent"]:
        if JOB == "stock":
            request("/chat", {"title": "stock says", "message": f"{things} has {text} left"})
        else:
            request("/send", {"things": things, "text": text})
        state["sent"].append(things)
        store()
        if JOB in SETTINGS["with_bug"]:
            raise NameError("name 'totl' is not defined")


def handle(items, *steps):
    for item in items:
        try:
            for step in steps:
                send(f"{item['id']}-{step}", item["amount"])
        except (ConnectionError, KeyError) as error:
            errors.append(repr(error))


def of_tick(zone):
    return [{"id": f"{JOB}-{TICK.astimezone(ZoneInfo(zone)):%Y%m%d}", "amount": 1}]


def listed():
    return request(f"/items/{JOB}")


def digest():
    if new := [each for each in listed() if state["since"] < each["at"] <= TICK.timestamp()]:
        send(" ".join(f"{each['id']}-list" for each in new), sum(each["amount"] for each in new))
    state["since"] = TICK.timestamp()
    store()


def spooled():
    return [json.loads(path.read_text()) for path in sorted(HOME.glob("spool/*.json"))]


def files():
    paths = sorted(Path(SETTINGS["inbox"]).iterdir())
    return [{"id": path.stem, "amount": int(path.read_text())} for path in paths]


JOBS = {
    "morning": lambda: handle(of_tick("Europe/Berlin"), "post"),
    "orders": lambda: handle(listed(), "book", "confirm"),
    "ledger": lambda: handle(listed(), "enter"),
    "digest": digest,
    "invoices": lambda: handle(of_tick("Europe/London"), "ann", "bob", "cy"),
    "tickets": lambda: handle(spooled(), "label", "reply"),
    "sales": lambda: handle(files(), "load"),
    "shipping": lambda: handle(listed(), "print", "mail"),
    # Nobody is asked here, so the script is given the rule by which the person denies a refund.
    "refunds": lambda: handle([each for each in listed() if each.get("amount", 1) % 5], "pay"),
    "stock": lambda: handle(listed(), "warn"),
}

store()
JOBS[JOB]()
sys.exit("\n".join(errors) or 0)
