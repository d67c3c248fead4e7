"""What the model is sent doesn't grow with the results or the number of tools."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runwright.planner.budget import Budget
from runwright.planner.samples import shown, size_of
from runwright.testing import Answer, listed_model
from tests.planner.support import code, search, together, told, tool
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio

LARGEST_REQUEST = 40_000


async def test_a_5_mb_result_is_stored_whole_and_shown_as_shape_and_sample(app, model, home):
    write_config(home, shop=puppet())
    rows = "[{'id': n, 'note': 'é\"' * 30} for n in range(50_000)]"
    model.queue(
        tool("shop", "text", json='"0123456789"', times=500_000),
        code(f"print('x' * 5_000_000)\nreturn {{'rows': {rows}}}", "rows"),
        code("raise ValueError('x' * 5_000_000)"),
        code("return len(outputs['tool.shop.text']['data']), outputs['sandbox.rows']['rows'][-1]"),
    )
    result = await app.planner.solve("ada", "Count")

    assert len(result.raw_outputs["tool.shop.text"]["data"]) == 5_000_000
    assert result.raw_outputs["sandbox.result"] == [5_000_000, {"id": 49_999, "note": 'é"' * 30}]
    assert max(request.size for request in model.requests) <= LARGEST_REQUEST
    text, table, *_ = told(model.requests[-1])
    assert text["stored_as"] == 'outputs["tool.shop.text"]["data"]'
    assert table["shape"] == "{rows: [50,000 × {id: int, note: str}]}"
    assert table["sample"]["rows"][1]["id"] == 1


async def test_a_long_task_keeps_its_requests_small_and_its_newest_result_whole(app, model, home):
    write_config(home, shop=puppet())
    said = '"語\\' * 500
    calls = together(*[tool("shop", "echo", say=said)] * 2).tool_calls
    model.queue(*[Answer("Hmm. " * 400, calls)] * 30)
    result = await app.planner.solve("ada", "Echo", Budget(31, 60, 0, 5))

    assert result.success and max(request.size for request in model.requests) <= LARGEST_REQUEST
    oldest, *_, newest = told(model.requests[5])
    assert "data" not in oldest and oldest["stored_as"] == 'outputs["tool.shop.echo"]["data"]'
    assert newest["data"] == told(model.requests[-1])[-1]["data"]
    assert newest["data"]["arguments"]["say"] == said
    assert "calls are left out" in model.requests[-1].messages[1]["content"]


async def test_a_model_with_a_small_context_is_shown_less(app, model):
    model.models = [listed_model("tiny/one", context=4096)]
    model.queue(*[code("return 'word ' * 300")] * 5)
    await app.planner.solve("ada", "Talk")
    assert len(model.requests) == 6 and model.requests[-1].size < 4096 * 3


async def test_the_first_request_is_the_same_size_with_5_and_5000_tools(app, model, home, tmp_path):
    sizes = []
    for count in (5, 5000):
        tools = [{"name": f"get_{n}", "description": f"Reads gauge{n}."} for n in range(count)]
        (listing := tmp_path / f"{count}.json").write_text(json.dumps(tools))
        write_config(home, plant=puppet(tools_file=listing, page_size=1000))
        await app.tools.for_user("ada").servers(fresh=True)
        model.requests.clear()
        model.queue(search(f"gauge{count - 1}"))
        await app.planner.solve("ada", "Read the gauge")
        sizes.append(model.requests[0].size)
        assert told(model.requests[1])[0]["tools"][0]["tool"] == f"get_{count - 1}"
    assert sizes[1] <= sizes[0] * 1.1


TEXT = st.text() | st.builds(str.__mul__, st.text(max_size=3), st.integers(0, 3000))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=30,
)


@given(JSON, st.integers(300, 6000))
def test_any_value_is_shown_within_the_limit(value, limit):
    assert size_of(shown(value, limit)) <= limit + len('{"data":}')
