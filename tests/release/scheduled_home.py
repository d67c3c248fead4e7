"""Stores two live schedules for later releases to fire: `python -m tests.release.scheduled_home`.

One is made with `confirm` off. The other is made with `confirm` on, and has a standing rule.
"""

import os
from pathlib import Path

from runwright import Decision, Runwright, __version__
from tests.release.killed_home import FACTORY, write

SCHEDULED = Path(__file__).with_name("scheduled")
SETTINGS = {"fake_client_factory": FACTORY, "allow_host": "127.0.0.1", "tool_search": "keyword"}
JOB = """\
from sandbox_py import fetch, state
from sandbox_py.servers import slack

async def main() -> None:
    "Post a numbered message."
    state["count"] += 1
    await slack.slack_post_message(channel="#a", text=f"NAME {state['count']}")
    if "url" in state:
        await fetch(state["url"], method="POST")
"""


def schedule(folder, database_url):
    os.environ["POSTS_FILE"] = str(folder / "posts")
    home = folder / "home"
    settings = {"home": home, "database_url": database_url, "user": "dev-local", **SETTINGS}
    for name, confirm in [("unasked", "off"), ("ruled", "writes")]:
        always = {"confirm": confirm, "on_approval": lambda _call: Decision(always=True)}
        with Runwright(**settings, **always) as client:
            uses = ["slack.slack_post_*", "host:127.0.0.1"]
            client.saved.save(name, JOB.replace("NAME", name), uses=uses)
            client.saved.set_state(name, {"count": 6})
            assert client.saved.call(name)["successful"]
            client.schedules.create(name, "* * * * * *", timezone="UTC")
    return home


if __name__ == "__main__":
    write(SCHEDULED / __version__, schedule)
