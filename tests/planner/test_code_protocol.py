"""Models that can't call functions write code in plain text."""

import pytest

from runwright.planner.budget import Budget
from runwright.testing import Answer, listed_model
from tests.planner.support import code, post, posted
from tests.planner.test_notebook import run_again
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio


def block(source):
    return Answer(f"Let me see.\n```python\n{source}\n```\nIt gives 99.")


@pytest.fixture
def app(planner_app):
    return planner_app(planner_protocol="code")


async def test_a_script_calls_tools_with_no_import_or_await_and_finishes(app, model):
    script = """\
def amounts():
    return gmail.gmail_search("invoice")["data"]["messages"]
total = sum(int(mail["messageText"].split()[1]) for mail in amounts())
if total:
    slack.slack_post_message("#a", f"{total} EUR")
    finish(total)
fail("No invoices.")"""
    model.queue(block(script))
    result = await app.planner.solve("ada", "Search my mail for invoices, and post their total")

    assert (result.success, result.final_summary, posted()) == (True, "420", ["420 EUR"])
    assert [(step.number, step.type) for step in result.steps] == [(1, "sandbox"), (1, "finish")]
    (request,) = model.requests
    assert "tools" not in request.body and "gmail.gmail_search(query" in request.text
    await run_again(app, result.notebook_id)
    assert posted() == ["420 EUR"] * 2


@pytest.mark.parametrize(
    ("source", "returned"),
    [
        ("x = 6\nx * 7", 42),
        ("import json, gmail\nlen(gmail.gmail_search('a')['data']['messages'])", 2),
        ("found = await gmail.gmail_search('a')\nreturn found['successful']", True),
        ("from tools import gmail\ngmail.gmail_search('a')['successful']", True),
        ("from gmail import gmail_search as find, nothing\nfind('a')['successful']", True),
        ("gmail = [3]\ngmail.pop()", 3),
        ("call_tool('gmail', 'gmail_search', {'query': 'a' * 2})['successful']", True),
        ("{'next_call': 'fin' + 'ish', 'summary': 'x'}", {"next_call": "finish", "summary": "x"}),
    ],
)
async def test_a_block_gives_its_value_and_plain_text_then_answers(app, model, source, returned):
    model.queue(block(source), "That is all.")
    result = await app.planner.solve("ada", "Compute")
    assert result.raw_outputs == {"sandbox.result": returned}
    assert (result.success, result.final_summary) == (True, "That is all.")


async def test_a_server_with_the_name_of_a_standard_module_does_not_hide_it(app, model, home):
    write_config(home, time=puppet())
    model.queue(block("import time\ntime.gmtime(0).tm_year"), block("time.echo()['successful']"))
    result = await app.planner.solve("ada", "When?")
    assert list(result.raw_outputs.values()) == [1970, True]


async def test_search_paging_and_questions_work_from_code(app, model):
    model.queue(block("found = search_tools('post to ' + 'slack')\nprint(found)"))
    model.queue(block("'abcdef'"), block("read_result('sandbox.result#2', offset=4)"))
    model.queue(block("ask_user('Which one?')"))
    result = await app.planner.solve("ada", "Go", can_ask=True)

    assert (result.error_code, result.error) == ("needs_input", "Which one?")
    assert "slack_post_message" in model.requests[1].messages[-1]["content"]
    assert '"text":"ef"' in model.requests[3].messages[-1]["content"]


@pytest.mark.parametrize(
    "replies",
    [
        ["It is about 7 million."],
        [block("1 / 0"), "It is 3."],
        [block("search_tools('mail')"), "Now I will read the mail."],
        [block("slack.slack_post_message('#closed', 'hi')\nfinish('Posted.')")],
        [block("1 + 1"), "Not finished: there is more."],
    ],
)
async def test_an_answer_with_no_result_behind_it_is_no_success(app, model, replies):
    model.queue(*replies)
    result = await app.planner.solve("ada", "Go", Budget(max_steps=len(replies)))
    assert result.error_code == "budget_exceeded"


async def test_code_that_was_cut_off_is_not_run(planner_app, model):
    model.queue(block("slack.slack_post_message('#a', 'hi')\n" + "x = 1\n" * 200))
    app = planner_app(planner_protocol="code", max_output_tokens=64)
    result = await app.planner.solve("ada", "Post")
    assert "cut off" in result.steps[0].error and not posted()


@pytest.mark.parametrize(
    "text",
    [
        "run_code('''\nreturn 1234 * 5678\n''')",
        'I will compute it.\n\nrun_code(code="return 1234 * 5678")\n\nThat gives it.',
        '<tool_call>[{"name": "run_code", "arguments": {"code": "return 1234*5678"}}]</tool_call>',
        '```json\n{"name": "run_code", "parameters": {"code": "return 1234 * 5678"}}\n```',
    ],
)
async def test_auto_takes_a_call_that_is_written_as_text_and_changes_over(planner_app, model, text):
    model.queue(text, "It is 7006652.")
    result = await planner_app().planner.solve("ada", "What is 1234 times 5678?")
    assert result.success and result.raw_outputs == {"sandbox.result": 7006652}
    assert ["tools" in request.body for request in model.requests] == [True, False]


@pytest.mark.parametrize(
    "replies", [[block("slack.slack_post_message('#a', 'hi')")], ["Hm.", "Hm."]]
)
async def test_auto_changes_over_without_running_what_may_be_an_example(
    planner_app, model, replies
):
    model.queue(*replies, block("finish('Done.')"))
    app = planner_app()
    result = await app.planner.solve("ada", "Go")
    assert result.success and not posted()
    assert "tools" not in model.requests[-1].body and len(model.requests[-1].messages) == 2

    await app.planner.solve("ada", "Go on", continue_run_id=result.run_id)
    assert "tools" not in model.requests[-1].body


async def test_auto_stays_with_a_model_that_has_called_a_function(planner_app, model):
    model.queue(code("return 1"), block("print('an example')"))
    await planner_app().planner.solve("ada", "Go")
    assert all("tools" in request.body for request in model.requests)


async def test_auto_uses_code_where_no_listed_model_has_tools(planner_app, model):
    model.models = [listed_model("a/b", tools=False)]
    model.queue(block("finish('Done.')"))
    assert (await planner_app().planner.solve("ada", "Go")).success
    refused = await planner_app(planner_protocol="tools").planner.solve("ada", "Go")
    assert "tool calling" in refused.error and len(model.requests) == 1


@pytest.mark.parametrize(("protocol", "error_code"), [("auto", None), ("tools", "model_failed")])
async def test_a_server_that_refuses_tools_midway(planner_app, model, protocol, error_code):
    model.queue(post("hi"), Answer.error(400, "acme/small does not support tools"), "Posted.")
    app = planner_app(planner_protocol=protocol, planner_model="acme/small")
    assert (await app.planner.solve("ada", "Post")).error_code == error_code
    if protocol == "auto":
        assert "call_tool(provider='slack'" in model.requests[-1].messages[2]["content"]
        assert posted() == ["hi"]
