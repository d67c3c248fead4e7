"""The planner, offline. Its model is scripted, and Gmail and Slack are a local stand-in.

The loop, the sandbox, Composio's SDK, the budget and the notebook are the real ones.
"""

import json
import sys
import tempfile

from runwright import Runwright, RunwrightError
from runwright.testing import Answer, ChatRequest, ModelServer
from runwright.testing.composio import ComposioStandIn

TASK = "Find my unread invoices and post their total to #finance"
INBOX = [
    {"subject": "Invoice 17", "messageText": "Due: 120 EUR", "labelIds": ["UNREAD"]},
    {"subject": "Invoice 18", "messageText": "Due: 300 EUR", "labelIds": ["UNREAD"]},
    {"subject": "Invoice 9", "messageText": "Due: 75 EUR", "labelIds": []},
]
ADD_UP = """\
from sandbox_py.servers import gmail
found = await gmail.gmail_search(query="is:unread invoice")
return sum(int(mail["messageText"].split()[1]) for mail in found["data"]["messages"])
"""


def scripted_model(request: ChatRequest) -> Answer:
    """Picks its next call by the results so far."""
    match [json.loads(each["content"]) for each in request.messages if each["role"] == "tool"]:
        case []:
            return Answer.call("search_tools", query="find unread email, post to a channel")
        case [_]:
            return Answer.call("run_code", code=ADD_UP, label="total")
        case [_, {"data": total}]:
            message = {"channel": "#finance", "text": f"Unread invoices: {total} EUR"}
            return Answer.call(
                "call_tool", provider="slack", tool="slack_post_message", arguments=message
            )
        case [_, {"data": total}, {"successful": True}]:
            return Answer.call("finish", summary=f"Posted the total of {total} EUR to #finance.")
        case results:
            return Answer.call("fail", reason=results[-1]["error"])


def show(client: Runwright, composio: ComposioStandIn) -> bool:
    print(f"The model is scripted, and Gmail and Slack are a stand-in.\n\nTask: {TASK}", flush=True)
    result = client.planner.do(TASK)
    for step in result.steps:
        print(f"  [{step.number}] {step.title}")
    print(f"{result.final_summary}\n")
    for post in composio.posts:
        print(f"{post['channel']}: {post['text']}")
    print(f"\nThe task left a notebook:\n\n{client.notebooks.get(result.notebook_id).export()}")
    return result.success


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as home,
        ModelServer(scripted_model) as model,
        ComposioStandIn() as composio,
    ):
        composio.inbox += INBOX
        composio.connect("demo", "gmail")
        composio.connect("demo", "slack")
        settings = {"tool_search": "keyword", "planner_model": "acme/small", "database_url": None}
        try:
            with Runwright(
                home=home, user="demo", **settings, **model.settings, **composio.settings
            ) as client:
                sys.exit(0 if show(client, composio) else 1)
        except RunwrightError as error:
            sys.exit(f"runwright: {error}")
