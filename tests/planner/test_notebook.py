"""The notebook that a task leaves."""

import asyncio
import threading
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from runwright.planner.budget import Budget
from runwright.testing import Answer
from tests.planner.support import INVOICES, code, finish, post, posted, received, search, tool
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

TOTAL = """
    from sandbox_py import outputs
    # Each text reads "Due: 120 EUR".
    mails = outputs["tool.gmail.gmail_search"]["data"]["messages"]
    return sum(int(mail["messageText"].split()[1]) for mail in mails)
"""
REPORT = """
    from sandbox_py.servers import slack
    await slack.slack_post_message("#finance", f"Total: {outputs['sandbox.total']}")
"""


async def run_again(app, notebook_id):
    ran = {cell.id: output async for cell, output in app.notebooks.execute_all("ada", notebook_id)}
    assert [output.stderr for output in ran.values() if not output.success] == []
    return ran


async def test_it_runs_again_on_new_data_with_no_model(app, make_app, model, monkeypatch):
    model.queue(
        search("mail"), tool("gmail", "gmail_search", query="invoice"), code("return 1 / 0")
    )
    model.queue(code(TOTAL, "total"), post("x", "#closed"), code(REPORT), post('It\'s "done"\n'))
    result = await app.planner.solve("ada", "Report my invoices")
    cells = {cell.id: cell.content for cell in await app.notebooks.cells("ada", result.notebook_id)}

    assert (await app.notebooks.output("ada", result.notebook_id, "step-4")).value == "420"
    assert "# Each text reads" in cells["step-4"] and "ZeroDivisionError" in cells["step-3"]
    warned = [name for name, text in cells.items() if "may send or change" in text]
    assert warned == ["step-6-note", "step-7-note"]

    received.clear()
    model.requests.clear()
    monkeypatch.setitem(INVOICES[0], "messageText", "Due: 700 EUR")
    keyless = make_app(fake_client_factory=app.settings.fake_client_factory)
    exported = await app.notebooks.export("ada", result.notebook_id)
    await run_again(keyless, (await keyless.notebooks.open_content("ada", exported)).id)
    assert posted() == ["Total: 1000", 'It\'s "done"\n'] and not model.requests


async def test_cells_give_what_the_plans_gave(app, model):
    plans = [
        'text = """a\n  b\nc"""\nreturn text',
        "from math import *\nreturn floor(pi)",
        "async def main():\n\treturn 5\nreturn asyncio.run(main())",
        "# nothing",
        "import datetime\nreturn {1: (2, 3), 'on': datetime.date(2020, 1, 2), 'set': {4}}",
        "outputs['sandbox.4']['1'].clear()\nreturn outputs['sandbox.4']['on'][:4]",
        "return outputs['sandbox.4']['1'], json.dumps(1)",
    ]
    model.queue(*(Answer.call("run_code", code=p, label=str(n)) for n, p in enumerate(plans)))
    result = await app.planner.solve("ada", "Compute", Budget(max_code_runs=len(plans)))
    assert len(result.raw_outputs) == len(plans)

    ran = await run_again(app, result.notebook_id)
    for step in result.steps[:-1]:
        assert (ran[step.id].value or "None") == repr(result.raw_outputs[step.output_key])


async def test_code_too_deep_to_rewrite_stays_as_text(app, model):
    model.queue(code(f"'''Adds.'''\nreturn {'+'.join('1' * 700)}"))
    result = await app.planner.solve("ada", "Add")
    assert result.success and result.raw_outputs == {"sandbox.result": 700}
    assert (await app.notebooks.cell("ada", result.notebook_id, "step-1")).type == "markdown"


async def test_text_from_the_task_and_the_model_stays_text(app, model):
    text = "```\n# Heading ![a](b) <b>\n````\n###### x.py\n'''\"\"\""
    model.queue(Answer(text, code("return 1", text).tool_calls), finish(text))
    result = await app.planner.solve("ada", text)

    await run_again(app, result.notebook_id)
    cells = await app.notebooks.cells("ada", result.notebook_id)
    page = "".join(MarkdownIt().render(cell.content) for cell in cells if cell.type == "markdown")
    assert page.count("# Heading") >= 3
    assert not any(tag in page for tag in ("<h1", "<h6", "<img", "<b>"))


async def test_it_fills_while_the_task_runs_and_deleting_it_harms_nothing(app, model):
    gate = threading.Event()
    model.queue(post("one"), replace(finish(), gate=gate))
    solving = asyncio.create_task(app.planner.solve("ada", "Post"))

    async def has_the_step():
        found = (await app.notebooks.search("ada")).notebooks
        return found and found[0].cell_count == 4

    await eventually(has_the_step)
    await app.notebooks.delete("ada", (await app.notebooks.search("ada")).notebooks[0].id)
    gate.set()
    assert (await solving).success


async def test_a_step_is_stored_though_the_notebook_has_no_room_for_it(planner_app, model):
    app = planner_app(max_cells=3)
    model.queue(code("return 42"), finish())
    result = await app.planner.solve("ada", "Count")
    assert result.success
    assert list(result.raw_outputs.values()) == [42]
    (notebook,) = (await app.notebooks.search("ada")).notebooks
    assert notebook.cell_count == 2
