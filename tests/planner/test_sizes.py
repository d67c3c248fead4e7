"""What the model is shown fits its context and the budget, and its prompt can be cached."""

import json
import os
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runwright.planner.budget import Budget
from runwright.planner.samples import page, shown, size_of
from runwright.testing import Answer, listed_model
from tests.planner.support import code, finish, search, together, told, tool
from tests.tools.support import puppet, real, write_config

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


async def test_a_long_task_keeps_its_newest_results_its_signatures_and_its_notes(
    planner_app, model, home
):
    write_config(home, shop=puppet())
    said = '"語\\' * 500
    calls = together(*[tool("shop", "echo", say=said)] * 2).tool_calls
    model.queue(search("echo"), *[Answer(f"Note {n}.", calls) for n in range(30)])
    app = planner_app(planner_history_limit=30_000)
    result = await app.planner.solve("ada", "Echo", Budget(32, 60, 0, 5))

    assert result.success and max(request.size for request in model.requests) <= LARGEST_REQUEST
    for request in model.requests[2:]:
        assert [each["data"]["arguments"]["say"] for each in told(request)[-2:]] == [said] * 2
    shortened = json.loads(model.requests[-1].messages[1]["content"].splitlines()[-1])
    assert told(model.requests[1])[0]["tools"][0]["signature"] in shortened["tools"]
    assert shortened["steps"][-2]["notes"].startswith("Note")
    assert shortened["steps"][-1]["stored_as"].startswith('outputs["tool.shop.echo#')
    assert shortened["steps_left_out"] > 0


@pytest.mark.parametrize("context", [200_000, 16_000])
async def test_four_fifths_of_a_20_step_task_are_a_repeated_prefix(app, model, home, context):
    write_config(home, shop=puppet())
    model.models = [listed_model("anthropic/claude", context=context)]
    model.queue(*[tool("shop", "text", json=f'"result {n} "', times=200) for n in range(19)])
    await app.planner.solve("ada", "Read on", Budget(max_steps=20))

    def as_cached(request):
        """A provider's cache doesn't tell a text from the same text with a cache mark."""
        parts = [json.dumps(request.body["tools"])]
        for message in request.messages:
            content = message["content"]
            text = content[0]["text"] if isinstance(content, list) else content
            parts.append(json.dumps(message | {"content": text}))
        return "".join(parts)

    prompts = [as_cached(request) for request in model.requests]
    repeated = sum(len(os.path.commonprefix(pair)) for pair in pairwise(prompts))  # noqa: RUF071
    print(f"{repeated / sum(map(len, prompts)):.1%} repeated")
    assert len(prompts) == 20 and repeated >= 0.8 * sum(map(len, prompts))
    assert ("shortened" in model.requests[-1].messages[1]["content"]) == (context == 16_000)
    assert all("cache_control" in json.dumps(request.body) for request in model.requests)


async def test_every_result_of_one_reply_is_shown(app, model, home):
    write_config(home, shop=puppet())
    model.queue(together(*[tool("shop", "text", json=f'"{n:02}"', times=2000) for n in range(12)]))
    await app.planner.solve("ada", "Read")
    assert [each["data"] for each in told(model.requests[1])] == [
        f"{n:02}" * 2000 for n in range(12)
    ]


@pytest.mark.parametrize(
    ("context", "price", "usd", "is_whole"),
    [
        (200_000, 1, 0.5, True),
        (32_000, 1, 0.5, False),
        (200_000, 5, 0.5, False),
        (200_000, 5, 2, True),
    ],
)
async def test_what_is_shown_whole_grows_with_context_and_budget(
    app, model, context, price, usd, is_whole
):
    model.models = [listed_model("a/b", price, context=context)]
    model.queue(code("return 'x' * 70_000"))
    await app.planner.solve("ada", "Read", Budget(max_llm_cost_usd=usd))
    stated = re.search(r"shown whole up to ([\d,]+) bytes", model.requests[0].text)
    assert ("data" in told(model.requests[1])[0]) == is_whole
    assert (int(stated[1].replace(",", "")) > 70_000) == is_whole


def reader_of_notes():
    """A model that knows only what each request shows it. It keeps what it learns as notes."""

    def script(request):
        *_, last = [{}, *told(request)]
        shown = last.get("text") or json.dumps(last.get("data"))
        noted = re.findall(r"Leaving: ([\w ]*)\.", request.text)
        names = sorted({*" ".join(noted).split(), *re.findall(r"(\w+) may well leave", shown)})
        notes = f"Leaving: {' '.join(names)}."
        calls_left = last.get("budget_left", {}).get("tool_calls")
        if "last_reply" in last:
            return Answer(f"Not finished: some notes are not archived. {notes}")
        if request.messages[-1]["content"] == "Go on" or "tools" in last:
            step = code(READ_NOTES if "tools" in last else ARCHIVE_NOTES, "notes")
        elif "too_large" in last:
            step = Answer.call("read_result", key=last["stored_as"])
        elif offset := last.get("next_offset"):  # Pages overlap, so that none cuts a name in two.
            step = Answer.call("read_result", key="sandbox.notes", offset=offset - 40)
        elif last.get("data") == "archived":
            step = finish(notes)
        else:
            step = (
                search("read, list and move files") if calls_left is None else code(ARCHIVE_NOTES)
            )
        return Answer(notes, step.tool_calls)

    return script


LIST_NOTES = """
from sandbox_py.servers import files
listing = (await files.list_directory(path="notes"))["data"]["content"]
names = [line.split()[-1] for line in listing.splitlines()]
"""
READ_NOTES = f"""{LIST_NOTES}
read = await files.read_multiple_files(paths=["notes/" + name for name in names])
return read["data"]["content"]
"""
ARCHIVE_NOTES = f"""{LIST_NOTES}
for name in names:
    await files.move_file(source="notes/" + name, destination="archive/" + name)
return "archived"
"""


@pytest.mark.parametrize(("context", "price"), [(200_000, 1), (200_000, 3), (32_000, 1)])
async def test_36_notes_are_read_and_archived_past_the_limit_of_calls(
    app, model, home, tmp_path, context, price
):
    folder = tmp_path / "files"
    (folder / "notes").mkdir(parents=True)
    (folder / "archive").mkdir()
    for n in range(36):
        filler = "The call went over the usual points. " * 26
        news = f"Client{n} may well leave. " if n in (3, 17, 35) else ""
        (folder / "notes" / f"{n:02}.txt").write_text(filler + news + filler)
    write_config(home, files=real("filesystem", folder))
    model.models = [listed_model("a/b", price, context=context)]
    model.script = reader_of_notes()
    found = "Leaving: Client17 Client3 Client35."

    first = await app.planner.solve("ada", "Read my notes, say who might leave, and archive them")
    assert first.error_code == "budget_exceeded" and "max_tool_calls" in first.error
    assert found in first.report and "27 × files.move_file" in first.report

    second = await app.planner.solve("ada", "Go on", continue_run_id=first.run_id)
    assert (second.success, second.final_summary) == (True, found)
    assert len(list((folder / "archive").iterdir())) == 36


async def test_a_repeated_search_does_not_describe_its_tools_again(app, model, home, tmp_path):
    write_config(home, files=real("filesystem", tmp_path))
    model.queue(*[search("read a file")] * 2)
    await app.planner.solve("ada", "Look")
    first, second = (each["tools"] for each in told(model.requests[-1]))
    assert [each["signature"] for each in first] == [each["signature"] for each in second]
    assert [bool(each["description"]) for each in second] == [True] + [False] * 7


async def test_a_prompt_that_is_too_long_for_the_model_is_shortened(app, model):
    model.queue(*[code("return 'word ' * 1000")] * 4)
    too_long = Answer.error(400, "This model's maximum context length is 4096 tokens")
    model.script = lambda request: too_long if request.size > 15_000 else finish()
    assert (await app.planner.solve("ada", "Talk")).success
    assert told(model.requests[-1])[-1]["data"] == "word " * 1000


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


@given(TEXT, st.integers(400, 3000))
def test_pages_fit_and_add_up_to_the_text(text, limit):
    pages = [page(text, 0, limit)]
    while offset := pages[-1]["next_offset"]:
        pages.append(page(text, offset, limit))
    assert "".join(each["text"] for each in pages) == text
    assert max(size_of(each["text"]) for each in pages) <= limit


@given(JSON, st.integers(300, 6000))
def test_any_value_is_shown_within_the_limit(value, limit):
    assert size_of(shown(value, limit)) <= limit + len('{"data":}')
