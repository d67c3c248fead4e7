"""An agent in a real host, whose model the test speaks for, and the services that it works with."""

import contextlib
import json
import os
import re
import shutil
import sys

import pytest

from runwright import Runwright
from runwright.testing.composio import ComposioStandIn
from tests.hosts.model import Reply, model_server
from tests.hosts.programs import PROGRAMS, write
from tests.hosts.terminal import Terminal, only_loopback

REQUEST = "Total my unread invoices, and post the sum to #finance every morning"
SETTINGS = 'tool_search = "keyword"\ntool_list_wait = 60'
"""Offline there is no model to search with, and a busy machine starts servers slowly."""
INBOX = [
    {"subject": "Invoice 17", "messageText": "Due: 120 EUR", "labelIds": ["UNREAD"]},
    {"subject": "Invoice 18", "messageText": "Due: 300 EUR", "labelIds": ["UNREAD"]},
]


class Agent:
    """`turn` is the host's last request to the model. `calls` names the tools that it called."""

    def __init__(self, program, terminal, model, client, composio):
        self.program, self.terminal, self.client = program, terminal, client
        self.composio, self._model = composio, model
        self.calls = []
        self.next_turn(seconds=30)
        if "ToolSearch" in self.turn.tools():
            # The request came sooner than a person's would, and perhaps before runwright was up.
            terminal.wait_until(lambda: self.search(f"select:{program.prefix}notebook_list"))
            self.calls.clear()

    def next_turn(self, seconds=0):
        self.terminal.wait_until(lambda: not self._model.turns.empty(), seconds)
        self.turn = self._model.turns.get()
        return self.turn

    def start(self, tool, /, **arguments):
        self.calls.append(tool)
        self.turn.reply.put(Reply(tool=self.program.prefix + tool, arguments=arguments))

    def result(self, seconds=0):
        """Waits for the JSON of the call's result, around which a host may put words of its own."""
        text = self.next_turn(seconds).result()
        assert '{"' in text, text
        return json.JSONDecoder().raw_decode(text, text.index('{"'))[0]

    def call(self, tool, /, **arguments):
        self.start(tool, **arguments)
        return self.result()

    def search(self, query):
        """Gives those of our tools that Claude Code's own search finds."""
        self.calls.append("ToolSearch")
        self.turn.reply.put(Reply(tool="ToolSearch", arguments={"query": query}))
        found = json.dumps(self.next_turn().last_message())
        return re.findall(rf'"tool_name": "{self.program.prefix}(\w+)"', found)

    def dialog(self, *texts):
        """Waits for a dialog that shows the texts, over however many lines."""

        def shows():
            words = " ".join(self.terminal.screen().split())
            return all(text in words for text in texts)

        self.terminal.wait_until(shows)

    def choose(self, number):
        self.program.choose(self.terminal, number)

    def waiting(self):
        (approval,) = self.terminal.wait_until(self.client.approvals.list)
        return approval

    def approve_once_told(self):
        """Plays a person who answers elsewhere, and only after the agent has told them to."""
        told = self.result(seconds=10)
        assert told["state"] == "waiting" and "runwright approvals review" in told["message"]
        self.start("code_result", executionId=told["executionId"], wait=50)
        self.client.approvals.approve(told["approvals"][0]["id"])


@contextlib.contextmanager
def agent_in(host, folder, interactive, settings=""):
    """Sets a host up as its manual page says, and gives it the request."""
    if sys.platform != "linux" or os.geteuid() or not (shutil.which("tmux") and shutil.which("ip")):
        pytest.skip("real hosts need Linux, root, tmux and ip")
    program = PROGRAMS[host](folder)
    home = folder / ".local/share/runwright"
    with only_loopback(), model_server() as model, ComposioStandIn() as composio:
        lines = [f'{name} = "{value}"' for name, value in composio.settings.items()]
        write(home / "settings.toml", "\n".join([*lines, SETTINGS, settings]))
        program.set_up(model.url)
        command = [*program.command(), *program.start(REQUEST, interactive)]
        with (
            contextlib.closing(Terminal(command, program.project, program.env)) as terminal,
            Runwright(home=home, serve_runs=False) as client,
        ):
            composio.inbox += INBOX
            for provider in ("gmail", "slack"):
                composio.connect(client.user, provider)
            yield Agent(program, terminal, model, client, composio)
