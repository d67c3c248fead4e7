"""The loop against a real model. It is too small to solve the task: the point is the protocol."""

import pytest

from runwright.planner.budget import Budget
from runwright.planner.records import TaskResult
from tests.planner.support import FACTORY
from tests.support.real_model import MODEL, real_model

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
