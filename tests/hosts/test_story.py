"""The README's story in each real host, on default settings, with its tool calls counted."""

import json
import textwrap

import pytest

from tests.hosts.model import Reply
from tests.hosts.programs import PROGRAMS
from tests.hosts.support import agent_in

WORK = """\
found = await gmail.gmail_search(query="is:unread invoice")
total = sum(int(mail["messageText"].split()[1]) for mail in found["data"]["messages"])
await slack.slack_post_message("#finance", f"Unread invoices: {total} EUR")
return total
"""
IMPORT = "from sandbox_py.servers import gmail, slack\n"
JOB = f'{IMPORT}\nasync def main() -> int:\n    """Post the total."""\n'
JOB += textwrap.indent(WORK, "    ")


@pytest.mark.parametrize("host", PROGRAMS)
def test_from_the_first_request_to_a_scheduled_job(host, tmp_path):
    has_dialogs = PROGRAMS[host].has_dialogs
    with agent_in(host, tmp_path, interactive=has_dialogs) as agent:

        def approve(*gist):
            if has_dialogs:
                agent.dialog(*gist)
                agent.choose(1)
            else:
                agent.approve_once_told()

        if host == "claude":
            assert {"tools_search", "code_run"} <= set(agent.search("search tools, run code"))
        else:
            assert sum(name.startswith(agent.program.prefix) for name in agent.turn.tools()) == 38
        found = agent.call("tools_search", query="search mail, post a message")
        assert "gmail_search" in str(found) and "slack_post_message" in str(found)

        agent.start("code_run", code=IMPORT + WORK)
        approve("Approve slack.slack_post_message?", "#finance", "Unread invoices: 420 EUR")
        assert agent.result()["result"] == 420

        if host == "claude":
            assert "tool_save" in agent.search("every morning")
        agent.start("tool_save", name="invoice_total", code=JOB, schedule={"cron": "0 9 * * 1-5"})
        approve("new tool invoice_total?", "slack.slack_post_message", "Monday through Friday")
        assert agent.result()["schedule"]["next_run"]

        assert len(agent.calls) <= (5 if has_dialogs else 7), agent.calls
        assert [post["text"] for post in agent.composio.posts] == ["Unread invoices: 420 EUR"]
        assert [each.tool for each in agent.client.schedules.list()] == ["invoice_total"]


@pytest.mark.slow
@pytest.mark.parametrize("host", ["claude", "codex"])
def test_with_no_terminal_the_host_neither_approves_nor_denies(host, tmp_path):
    with agent_in(host, tmp_path, interactive=False) as agent:
        if host == "claude":
            agent.search("run code")
        agent.start("code_run", code=IMPORT + WORK)
        agent.approve_once_told()
        assert agent.result()["result"] == 420 and len(agent.composio.posts) == 1


@pytest.mark.slow
def test_a_task_in_the_background_asks_and_is_not_completed_before_its_answer(tmp_path):
    with agent_in("claude", tmp_path, interactive=True, settings="task_after = 0.01") as agent:
        agent.search("run code")
        agent.start("code_run", code=IMPORT + WORK, wait=5)
        agent.dialog("Approve slack.slack_post_message?", "Unread invoices: 420 EUR")
        assert "completed" not in agent.terminal.screen()
        agent.client.approvals.approve(agent.waiting().id)
        agent.terminal.press("Escape")
        assert "moved to the background" in agent.next_turn().result()
        agent.turn.reply.put(Reply("It is running."))
        assert "finished" in json.dumps(agent.next_turn().body["messages"][-2:])
        assert len(agent.composio.posts) == 1
