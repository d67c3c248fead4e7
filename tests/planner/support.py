"""Fake Gmail and Slack clients, and short ways to script the planner's model."""

import json
import textwrap

from runwright.testing import Answer

FACTORY = f"{__name__}:clients"
INVOICES = [
    {"subject": "Invoice 17", "messageText": "Due: 120 EUR", "labelIds": ["UNREAD"]},
    {"subject": "Invoice 18", "messageText": "Due: 300 EUR", "labelIds": ["UNREAD"]},
]
SUM_INVOICES = """
    from sandbox_py.servers import gmail
    found = await gmail.gmail_search(query="is:unread invoice")
    return sum(int(mail["messageText"].split()[1]) for mail in found["data"]["messages"])
"""

received = []
"""(user, slug, payload) of every call in this process."""


class Client:
    def __init__(self, user):
        self.user = user

    def call(self, slug, payload):
        received.append((self.user, slug, payload))
        if payload.get("channel") == "#closed":
            return {"successful": False, "data": {}, "error": "channel_not_found"}
        data = {"messages": INVOICES} if slug == "GMAIL_FETCH_EMAILS" else {"ok": True}
        return {"successful": True, "data": data | {"account": self.user}, "error": None}


def clients(user):
    return {
        name: Client(user) for name in (["gmail"] if user == "mail-only" else ["gmail", "slack"])
    }


def posted():
    posts = (payload for _, slug, payload in received if slug == "SLACK_SEND_MESSAGE")
    return [post.get("markdown_text") or post["text"] for post in posts]


def search(query):
    return Answer.call("search_tools", query=query)


def tool(provider, name, /, **arguments):
    return Answer.call("call_tool", provider=provider, tool=name, arguments=arguments)


def post(text, channel="#finance"):
    return tool("slack", "slack_post_message", channel=channel, text=text)


def code(source, label=None):
    return Answer.call("run_code", code=textwrap.dedent(source), label=label)


def finish(summary="Done."):
    return Answer.call("finish", summary=summary)


def together(*answers):
    return Answer(tool_calls=[call for answer in answers for call in answer.tool_calls])


def told(request):
    """The results that a request shows the model."""
    return [json.loads(each["content"]) for each in request.messages if each["role"] == "tool"]


def invoice_script(request):
    """Goes by what it is told, as a model does, so it also serves a resumed task."""
    match told(request):
        case []:
            return search("find unread email, post to a slack channel")
        case [_]:
            return code(SUM_INVOICES, "total")
        case [_, total]:
            return post(f"Unread invoices: {total['data']} EUR")
        case [_, _, {"outcome": "unknown"}]:
            return post(f"Unread invoices: {told(request)[1]['data']} EUR")
        case [_, total, *_, last]:
            return finish(f"The total is {total['data']} EUR. The post is {last['outcome']}.")
