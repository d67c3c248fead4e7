"""All that an agent does with runwright, in each real host and its terminal."""

import json

import pytest

from tests.hosts.model import Reply
from tests.hosts.programs import PROGRAMS
from tests.hosts.support import agent_in

pytestmark = pytest.mark.slow

SETTINGS = 'allow_host = ["api.example.com"]\nmount = ["~/project"]'
SLACK = "from sandbox_py.servers import slack\n"
IMAGE_STARTS = ("iVBORw0K", "/9j/")


def post(text):
    return f"{SLACK}return (await slack.slack_post_message('#finance', {text!r}))['error']"


def posted(agent):
    return [each["text"] for each in agent.composio.posts]


@pytest.fixture(scope="module", params=PROGRAMS)
def agent(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with agent_in(request.param, folder, interactive=True, settings=SETTINGS) as agent:
        agent.host = request.param
        if agent.host == "claude":
            names = "code_run code_result notebook_create cell_create tool_save tool_get"
            wanted = [agent.program.prefix + name for name in [*names.split(), "schedule_update"]]
            agent.search(f"select:{','.join(wanted)}")
        yield agent


def approve(agent, gist):
    if agent.program.has_dialogs:
        agent.dialog(gist)
        agent.choose(1)
    else:
        agent.client.approvals.approve(agent.waiting().id)


def test_the_model_gets_the_instructions_whole(agent):
    told = json.dumps(agent.turn.body)
    if agent.host == "claude":
        assert told.count(agent.program.prefix) >= 38
    assert "Use code_run to run code" in told and "api.example.com" in told
    assert "asyncio.gather are one question." in told


def test_a_plot_reaches_the_model(agent):
    book = agent.call("notebook_create", title="Sums", language="python")["session"]["sessionId"]
    code = "import matplotlib.pyplot as plt\nplt.bar(['May', 'June'], [120, 300]);"
    before = json.dumps(agent.turn.body)
    ran = agent.call("cell_create", sessionId=book, type="code", content=code, run=True)
    assert ran["success"], ran
    after = json.dumps(agent.turn.body)
    assert any(after.count(start) > before.count(start) for start in IMAGE_STARTS)


def test_a_large_result_reaches_the_model_as_we_cut_it(agent):
    ran = agent.call("code_run", code="print('a b ' * 50_000, 'end')\nreturn 'c d ' * 50_000")
    assert ran["logs"].endswith("end\n") and ran["state"] == "finished"


def test_a_write_that_is_approved_in_time_takes_one_call(agent):
    agent.start("code_run", code=post("In time"))
    approve(agent, "In time")
    assert agent.result()["state"] == "finished" and "In time" in posted(agent)


def test_a_job_is_fired_and_read_with_the_tools_for_jobs(agent):
    code = f"{SLACK}async def main() -> int:\n    'Greet.'\n"
    code += "    await slack.slack_post_message('#all', 'Good morning')\n    return 7\n"
    agent.start("tool_save", name="greet", code=code, schedule={"cron": "0 9 * * *"})
    approve(agent, "new tool greet?")
    schedule = agent.result()["schedule"]
    agent.start("schedule_update", schedule_id=schedule["schedule_id"], run_now=True)
    approve(agent, "Approve runwright.schedule_update?")
    agent.start("tool_get", run_id=agent.result()["last_run_id"])
    approve(agent, "Good morning")
    assert agent.result()["status"] == "completed" and "Good morning" in posted(agent)


def test_a_call_outlasts_the_hosts_timeout(agent):
    agent.start("code_run", code="import time\ntime.sleep(62)\nreturn 6 * 70", timeout=120)
    if agent.host == "claude":
        assert "moved to the background" in agent.next_turn(seconds=50).result()
        agent.turn.reply.put(Reply("It is running."))
        assert "420" in json.dumps(agent.next_turn(seconds=15).body["messages"][-2:])
    else:
        running = agent.result(seconds=50)
        assert running["state"] == "running"
        agent.start("code_result", executionId=running["executionId"], wait=50)
        assert agent.result(seconds=15)["result"] == 420


def test_the_hosts_own_ways(agent):
    """Each host has the checks that apply to it, on the session that the other tests use."""
    for check in OWN_WAYS[agent.host]:
        check(agent)


def its_search_finds_us(agent):
    wanted = {
        "run code": "code_run",
        "every morning": "tool_save",
        "call this API": "code_run",
        "plot chart": "cell_create",
    }
    for query, tool in wanted.items():
        assert tool in agent.search(query)


def a_long_call_can_be_read_and_denied(agent):
    text = "The unread invoices of May come to 420 EUR, and two of them are overdue since Friday"
    agent.start("code_run", code=post(text))
    agent.dialog("#finance", text, "runwright approvals list")
    agent.choose(3)
    assert "Denied by the user" in agent.result()["result"] and text not in posted(agent)


def a_dismissed_dialog_leaves_the_approval_open(agent):
    agent.start("code_run", code=post("Later"))
    agent.dialog("Later", "Answer")
    agent.terminal.press("Escape")
    agent.approve_once_told()
    assert agent.result()["state"] == "finished" and "Later" in posted(agent)


def more_brings_up_the_other_fields(agent):
    agent.start("code_run", code=post("More"))
    agent.dialog("More", "Answer")
    agent.choose(4)
    agent.dialog("fill in only the fields", "Field 1/6" if agent.host == "codex" else "Reason for")
    agent.client.approvals.deny(agent.waiting().id)
    agent.terminal.press("Escape")
    assert "Denied" in agent.result()["result"]


def the_person_sees_what_waits(agent):
    agent.start("code_run", code=post("Seen"))
    agent.dialog("waits for approval")
    agent.client.approvals.approve(agent.waiting().id)
    assert agent.result()["state"] == "finished"


def a_prompt_is_a_command(agent):
    agent.turn.reply.put(Reply("That is all."))
    agent.dialog("That is all.")
    agent.terminal.press("/runwright:optimize_notebook abc123 ")
    agent.dialog("abc123")
    agent.terminal.press("Enter")
    assert "Make notebook abc123 faster" in json.dumps(agent.next_turn().body)


DIALOGS = [
    a_long_call_can_be_read_and_denied,
    more_brings_up_the_other_fields,
    a_dismissed_dialog_leaves_the_approval_open,
]
OWN_WAYS = {
    "claude": [its_search_finds_us, *DIALOGS],
    "codex": DIALOGS,
    "gemini": [the_person_sees_what_waits],
    "opencode": [a_prompt_is_a_command],
}
