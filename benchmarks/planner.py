"""The planner's own time for a step, beside smolagents' CodeAgent on the same script.

Both run in a process of their own, and ask the same model server, which answers at once. A task is
timed whole, so ours includes storing the run and writing its notebook. Every step but the last runs
code, which is our dearest kind: each gets a fresh process. CodeAgent logs its steps unless it is
told not to, so it is timed both ways.
"""

import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness.peers import python_peer, timed_program
from benchmarks.harness.rows import Row, within
from benchmarks.harness.timing import medians
from runwright.testing import Answer, ChatRequest, ModelServer

MODEL = "acme/small"
STEPS = 10
CODE = "total = sum(n * n for n in range(100))\nprint(total)"
PRINTED = "328350"

OURS = f"""
from mcp_agent.agent import Budget, execute_mcp_task
def work():
    result = execute_mcp_task("Add up", user_id="ada", budget=Budget(max_code_runs={STEPS}))
    assert (result["final_summary"], result["budget_usage"]["steps_taken"]) == ("ok", {STEPS})
"""
PEER = f"""
import os, sys
from smolagents import CodeAgent, LogLevel, OpenAIModel
sys.stdout = open(os.devnull, "w")
url, key = os.environ["OPENROUTER_BASE_URL"], os.environ["OPENROUTER_API_KEY"]
model = OpenAIModel("{MODEL}", api_base=url, api_key=key)
agent = CodeAgent(tools=[], model=model, max_steps={STEPS}, verbosity_level=LogLevel.LEVEL)
def work():
    assert (agent.run("Add up"), len(agent.memory.steps) - 1) == ("ok", {STEPS})
"""


def script(request: ChatRequest) -> Answer:
    """The same code until its output has come back nine times, and then the answer."""
    is_last = sum(PRINTED in str(each["content"]) for each in request.messages) == STEPS - 1
    if request.body.get("tools"):
        return (
            Answer.call("finish", summary="ok") if is_last else Answer.call("run_code", code=CODE)
        )
    return Answer(f"<code>\n{'final_answer(' + repr('ok') + ')' if is_last else CODE}\n</code>")


def rows() -> Iterator[Row]:
    peer_python = python_peer("smolagents", "smolagents[openai]==1.26.0")
    with tempfile.TemporaryDirectory() as home, ModelServer(script) as server:
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
        ours = {"RUNWRIGHT_HOME": home, "RUNWRIGHT_PLANNER_MODEL": MODEL}
        env = {"HOME": home} | quiet | ours | server.env
        with (
            timed_program(sys.executable, OURS, env) as planner,
            timed_program(peer_python, PEER.replace("LEVEL", "INFO"), env) as peer,
            timed_program(peer_python, PEER.replace("LEVEL", "OFF"), env) as silent_peer,
        ):
            tasks = medians(planner, peer, silent_peer, rounds=30, pause=0.05)
    step, usual, silent = (each / STEPS for each in tasks)
    name = "a planner step that runs code"
    yield Row(name, step, peer=usual, peer_name="smolagents, its defaults", must=within(1))
    yield Row(name, step, peer=silent, peer_name="smolagents, logging off", aim=within(1))
