"""The planner with real models: the protocol with a tiny one, and small tasks with a larger."""

import hashlib
import json
from pathlib import Path

import anyio
import pytest

from benchmarks.harness.peers import python_peer
from runwright.planner.budget import Budget
from runwright.planner.records import TaskResult
from tests.planner.small_tasks import MAX_REPLY_TOKENS, MAX_STEPS, TASKS, reset_files
from tests.planner.support import FACTORY
from tests.support.real_model import CACHE, LARGER_MODEL, MODEL, real_model
from tests.tools.support import real, write_config

PEER = ("smolagents[openai,mcp]==1.26.0", "mcp<2")
SMALL_TASK_SETTINGS = {
    "planner_protocol": "code",
    "tool_search": "keyword",
    "max_output_tokens": MAX_REPLY_TOKENS,
    "node_timeout_seconds": 1800,
    "run_timeout_seconds": 3600,
}

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(1800)]


async def test_a_task_ends_within_its_budget_with_a_well_formed_result(make_app):
    with real_model() as settings:
        app = make_app(
            **settings,
            fake_client_factory=FACTORY,
            tool_search="keyword",
            model_prices={MODEL: {"prompt": 1, "completion": 3}},
            max_output_tokens=64,
            node_timeout_seconds=600,
        )
        task = "Find my unread invoices and post their total to #finance"
        result = await app.planner.solve("ada", task, Budget(3, 2, 1, 0.05))

    assert TaskResult.model_validate_json(result.model_dump_json()) == result
    assert result.error_code in (None, "budget_exceeded", "planner_fail_action"), result.error
    used = result.budget_usage
    assert 1 <= used.steps_taken <= 3 and used.tool_calls <= 2 and used.code_runs <= 1
    assert 0 < used.estimated_llm_cost_usd <= 0.05
    assert result.final_summary and await app.notebooks.cells("ada", result.notebook_id)


async def solve_small_task(app, task, folder):
    reset_files(folder)
    result = await app.planner.solve("ada", task.text, Budget(max_steps=MAX_STEPS))
    # CodeAgent too is judged by the answer that it writes when its steps are used up.
    answer = result.final_summary if result.success else None
    if result.steps and result.steps[-1].type == "report":
        answer = result.steps[-1].command["text"]
    tokens = result.cost.prompt_tokens + result.cost.completion_tokens
    solved = task.is_solved(answer, folder)
    row = {"task": task.name, "solved": solved, "tokens": tokens, "answer": answer}
    print("planner:", row, flush=True)
    return row


async def rows_of_code_agent(url, server, folder):
    """They take most of the time, so they are kept until the peer or a task changes."""
    script = Path(__file__).with_name("code_agent.py")
    sources = [each.read_text() for each in (script, script.with_name("small_tasks.py"))]
    digest = hashlib.sha256(repr([PEER, LARGER_MODEL, sources]).encode()).hexdigest()
    kept = CACHE / f"code-agent-{digest[:12]}.jsonl"
    command = [python_peer("smolagents-mcp", *PEER), script, kept, url, LARGER_MODEL, folder]
    await anyio.run_process(
        [*command, server["command"], *server["args"]], stdout=None, stderr=None
    )
    return [json.loads(line) for line in kept.read_text().splitlines()]


@pytest.mark.timeout(10800)
async def test_the_planner_solves_as_many_small_tasks_as_codeagent_with_no_more_tokens(
    make_app, home, tmp_path
):
    reset_files(folder := tmp_path / "files")
    write_config(home, files=(server := real("filesystem", folder)))
    with real_model(LARGER_MODEL) as settings:
        app = make_app(**settings, **SMALL_TASK_SETTINGS)
        ours = [await solve_small_task(app, task, folder) for task in TASKS]
        theirs = await rows_of_code_agent(settings["openrouter_base_url"], server, folder)

    def total(rows, name):
        return sum(row[name] for row in rows)

    for name, rows in {"planner": ours, "CodeAgent": theirs}.items():
        print(f"{name}: {total(rows, 'solved')} of {len(rows)}, {total(rows, 'tokens'):,} tokens")
    assert len(theirs) == len(TASKS) and total(theirs, "solved") > 0
    assert total(ours, "solved") >= total(theirs, "solved")
    assert total(ours, "tokens") <= total(theirs, "tokens")
