"""Solve a job once, then run it on a schedule with no model. It needs no key.

The model is scripted, and Gmail and Slack are a local stand-in. The commands are the real ones,
each in a process of its own, in a temporary home.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from planner_demo import INBOX, TASK, scripted_model

from runwright import Runwright
from runwright.gate.approvals.records import Approval
from runwright.testing import Answer, ChatRequest, ModelServer
from runwright.testing.composio import ComposioStandIn

SETTINGS = """\
user = "demo"
tool_search = "keyword"
planner_model = "acme/small"
log_level = "warning"
"""
TOOL = '''\
from sandbox_py.servers import gmail, slack


async def main(channel: str = "#finance") -> int:
    """Post the total of the unread invoices."""
    found = await gmail.gmail_search(query="is:unread invoice")
    total = sum(int(mail["messageText"].split()[1]) for mail in found["data"]["messages"])
    await slack.slack_post_message(channel, f"Unread invoices: {total} EUR")
    return total
'''
NEW_INVOICE = {"subject": "Invoice 19", "messageText": "Due: 80 EUR", "labelIds": ["UNREAD"]}
EVERY_FEW_SECONDS = "*/3 * * * * *"
TIMEOUT_SECONDS = 180


def script(request: ChatRequest) -> Answer:
    """The request for the tool's code is the one that offers no functions."""
    return scripted_model(request) if "tools" in request.body else Answer(f"```python\n{TOOL}```")


class Shell:
    def __init__(self, variables: dict[str, str]) -> None:
        own = {name: text for name, text in os.environ.items() if not name.startswith("RUNWRIGHT_")}
        self._env = own | variables

    @contextlib.contextmanager
    def started(self, *words: str) -> Iterator[subprocess.Popen[bytes]]:
        """Leaving kills the process, if it is still running."""
        print(f"\n$ runwright {shlex.join(words)}", flush=True)
        command = [sys.executable, "-m", "runwright", *words]
        with subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *words: str) -> None:
        with self.started(*words) as process:
            finish(process)


def next_approval(client: Runwright, process: subprocess.Popen[bytes]) -> Approval:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (waiting := client.approvals.wait(timeout=1)):
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit("No call came to wait for approval.")
    return waiting[0]


def finish(process: subprocess.Popen[bytes]) -> None:
    if process.wait(TIMEOUT_SECONDS):
        sys.exit("The command failed.")


def tell_story(
    shell: Shell, client: Runwright, model: ModelServer, composio: ComposioStandIn
) -> None:
    with shell.started("do", TASK, "--save", "invoice_total") as task:
        for _ in ("the post", "the tool's code"):
            shell.run("approvals", "approve", next_approval(client, task).id)
        finish(task)
    shell.run("tools", "show", "invoice_total")
    model_calls = len(model.requests)

    print("\nA new invoice arrives.")
    composio.inbox.append(NEW_INVOICE)
    shell.run("schedules", "add", "invoice_total", EVERY_FEW_SECONDS)
    with shell.started("worker") as worker:
        waiting = next_approval(client, worker)
    print(f"\nThe worker is killed while its post waits. Posts so far: {len(composio.posts)}")

    with shell.started("worker"):
        shell.run("approvals", "approve", waiting.id)
        shell.run("runs", "show", str(waiting.run_id), "--wait")

    print("\nSlack has:")
    for post in composio.posts:
        print(f"{post['channel']}: {post['text']}")
    print(
        f"Model calls: {model_calls} to solve and save, {len(model.requests) - model_calls} since"
    )


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as home,
        ModelServer(script) as model,
        ComposioStandIn() as composio,
    ):
        print("The model is scripted, and Gmail and Slack are a stand-in.")
        Path(home, "settings.toml").write_text(SETTINGS)
        composio.inbox += INBOX
        composio.connect("demo", "gmail")
        composio.connect("demo", "slack")
        variables = {"RUNWRIGHT_HOME": home, **model.env, **composio.environment}
        with Runwright(home=home, user="demo", database_url=None, serve_runs=False) as client:
            tell_story(Shell(variables), client, model, composio)
