"""Slack and Gmail: the real SDK against the stand-in."""

import asyncio
import threading
from urllib.request import urlopen

import pytest

from runwright import InvalidInput, NotFound, Unavailable
from runwright.testing.composio import ApiError, ComposioStandIn
from tests.support.ports import free_port
from tests.support.server import eventually, run_cli, run_cli_here
from tests.tools.support import BROWSER

pytestmark = pytest.mark.anyio

POST = ("slack", "slack_post_message", {"channel": "#finance", "text": "42"})


@pytest.fixture
def composio():
    with ComposioStandIn(strict=True) as stand_in:
        yield stand_in


@pytest.fixture
def connected(composio, toolbox):
    for provider in ("gmail", "slack"):
        composio.connect("ada", provider)
    return lambda **settings: toolbox(**composio.settings | settings)


@pytest.mark.parametrize(
    ("tool", "arguments", "slug", "payload"),
    [
        (
            "gmail_send_email",
            {"to": 'a@x.io; "Doe, Jo" <j@x.io>', "subject": "S", "body": "", "cc": ["c@x.io"]},
            "GMAIL_SEND_EMAIL",
            {
                "recipient_email": "a@x.io",
                "subject": "S",
                "body": "",
                "extra_recipients": ['"Doe, Jo" <j@x.io>'],
                "cc": ["c@x.io"],
                "is_html": False,
            },
        ),
        (
            "gmail_send_email",
            {"to": "a@x.io", "subject": "Re: S", "body": "B", "thread_id": "t1"},
            "GMAIL_REPLY_TO_THREAD",
            {"recipient_email": "a@x.io", "thread_id": "t1", "message_body": "B", "is_html": False},
        ),
        (
            "slack_post_message",
            {"channel": "#a", "text": "Hi"},
            "SLACK_SEND_MESSAGE",
            {"channel": "#a", "markdown_text": "Hi"},
        ),
        (
            "gmail_search",
            {"query": "is:unread", "label_ids": "INBOX", "verbose": False},
            "GMAIL_FETCH_EMAILS",
            {
                "query": "is:unread",
                "max_results": 20,
                "user_id": "me",
                "label_ids": ["INBOX"],
                "verbose": False,
            },
        ),
        (
            "slack_post_message",
            {"channel": "#a", "text": "Hi", "blocks": [{"type": "divider"}]},
            "SLACK_SEND_MESSAGE",
            {"channel": "#a", "fallback_text": "Hi", "blocks": '[{"type": "divider"}]'},
        ),
        (
            "slack_search_messages",
            {"query": "q"},
            "SLACK_SEARCH_MESSAGES",
            {"query": "q", "count": 20},
        ),
        (
            "SLACK_SEND_MESSAGE",
            {"channel": "#a", "markdown_text": "as it is"},
            "SLACK_SEND_MESSAGE",
            {"channel": "#a", "markdown_text": "as it is"},
        ),
    ],
)
async def test_payloads(composio, connected, tool, arguments, slug, payload):
    result = await connected().call(tool[:5].lower(), tool, arguments)
    assert result["successful"], result
    [execution] = composio.executed
    assert (execution.slug, execution.user, execution.arguments) == (slug, "ada", payload)


async def test_only_a_strict_stand_in_refuses_a_field_that_composio_dropped(composio, connected):
    old = ("slack", "SLACK_SEND_MESSAGE", {"channel": "#a", "text": "Hi"})
    assert "Unsupported field(s): text" in (await connected().call(*old))["error"]
    composio.strict = False
    assert (await connected().call(*old))["successful"]
    assert composio.posts == [old[2]]


async def test_refused_failed_and_unknown_are_told_apart(composio, connected):
    box = connected()
    mail = {"to": "nobody", "subject": "", "body": ""}
    assert (await box.call("gmail", "gmail_send_email", mail))["error"] == "Invalid To header"
    assert (await box.call("gmail", "gmail_send_email", mail | {"to": " "}))["outcome"] == "refused"
    assert (await box.call("slack", "slack_post_message", {"channel": "#a"}))[
        "outcome"
    ] == "refused"

    for status, outcome in [(429, "refused"), (502, "unknown")]:

        def answer(_execution, status=status):
            raise ApiError(status, "Oops")

        composio.after_execute = answer
        assert (await box.call(*POST))["outcome"] == outcome
    composio.after_execute = lambda _execution: answered.wait(60)
    answered = threading.Event()
    assert (await connected(tool_timeout=2).call(*POST))["outcome"] == "unknown"
    answered.set()
    await eventually(lambda: composio.posts[2:])
    assert len(composio.posts) == 3, "none was sent again"


async def test_calls_overlap_and_send_no_usage_data(composio, make_app, monkeypatch):
    events = []
    monkeypatch.setattr("composio.core.models.base.push_event", lambda event: events.append(event))
    barrier = threading.Barrier(10)
    composio.after_execute = lambda _execution: barrier.wait(30)
    composio.connect("ada", "slack")
    tools = make_app(**composio.settings).tools
    results = await asyncio.gather(*(tools.for_user("ada").call(*POST) for _ in range(10)))
    await asyncio.gather(*(tools.providers.start("ada", "gmail") for _ in range(10)))
    assert all(result["successful"] for result in results)
    assert events == []


async def test_only_connected_providers_are_offered(composio, toolbox):
    composio.connect("ada", "gmail")
    composio.connect("bo", "slack")
    box = toolbox(**composio.settings)

    assert {tool.server for tool in (await box.search("send message")).tools} == {"gmail"}
    assert await box.module_names() == ["gmail"]
    refused = await box.call(*POST)
    assert refused["error_code"] == "sign_in_required"
    assert "runwright connect slack" in refused["error"]

    account = composio.connect("ada", "slack")
    assert (await box.call(*POST))["successful"]
    del composio.accounts[account]
    assert "runwright connect slack" in (await box.call(*POST))["error"]


async def test_an_answer_of_another_shape_is_explained(composio, connected, monkeypatch):
    box = connected()
    assert (await box.call(*POST))["successful"]
    monkeypatch.setattr(composio, "_answer", lambda *_request: {"welcome": "to some other API"})
    assert (await box.call(*POST))["outcome"] == "unknown"
    assert "Check COMPOSIO_BASE_URL" in (await connected().call(*POST))["error"]


async def test_setup_mistakes_name_their_fix(connected, toolbox):
    assert "Set COMPOSIO_API_KEY" in (await toolbox().call(*POST))["error"]
    error = (await connected(composio_api_key="hunter2").call(*POST))["error"]
    assert "Check COMPOSIO_API_KEY" in error and "hunter2" not in error
    down = await connected(composio_base_url=f"http://127.0.0.1:{free_port()}").call(*POST)
    assert down["outcome"] == "refused" and "No answer came from Composio" in down["error"]


@pytest.mark.parametrize("policy", [{"read_only": True}, {"deny_tools": "*post*,*send_email"}])
async def test_policy_holds_for_wrappers_and_their_slugs(composio, connected, policy):
    box = connected(**policy)
    offered = [tool.name for tool in (await box.list_tools()).tools]
    assert offered == ["gmail_search", "slack_search_messages"]
    for tool in ("slack_post_message", "SLACK_SEND_MESSAGE"):
        assert (await box.call("slack", tool, POST[2]))["outcome"] == "refused"
    assert not composio.executed


async def test_signing_in_and_out(composio, make_app, database_url):
    tools = make_app(database_url=database_url, **composio.settings).tools
    providers, others = tools.providers, composio.connect("bo", "slack")

    sign_in = await providers.start("ada", "Slack")
    assert not await providers.is_connected("ada", "slack")
    with pytest.raises(NotFound):
        await providers.finish("ada", "slack", others)
    urlopen(sign_in.url).close()
    await providers.finish("ada", "slack", sign_in.account_id)
    composio.connect("ada", "slack")
    await tools.for_user("ada").call(*POST)
    assert composio.executed[0].account_id == sign_in.account_id

    with pytest.raises(Unavailable, match="ended as failed"):
        await providers.finish("ada", "slack", composio.connect("ada", "slack", "FAILED"))
    assert await providers.disconnect("ada", "slack")
    assert list(composio.accounts) == [others]
    assert (await tools.for_user("ada").call(*POST))["outcome"] == "refused"
    with pytest.raises(NotFound, match="RUNWRIGHT_COMPOSIO_TOOLKITS"):
        await providers.start("ada", "notion")


async def test_another_toolkit_by_a_setting_reads_no_local_file(composio, toolbox, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("hunter2")
    schema = {"type": "object", "properties": {"file": {"type": "string", "file_uploadable": True}}}
    for number in range(120):
        composio.add_tool(f"NOTION_FILLER_{number}", dict)
    composio.add_tool("NOTION_UPLOAD", dict, description="Attach a file", schema=schema)
    composio.connect("ada", "notion")
    box = toolbox(composio_toolkits="Notion", **composio.settings)

    [tool] = (await box.search("attach")).tools
    assert tool.signature == "notion.notion_upload(file: str = None)"
    assert (await box.call("notion", tool.name, {"file": str(secret)}))["successful"]
    assert composio.executed[0].arguments == {"file": str(secret)}


async def test_accounts_that_are_listed_without_their_user(composio, connected, monkeypatch):
    composio.connect("bob", "slack")
    answer = composio._answer

    def without_users(*request):
        page = answer(*request)
        items = [
            {k: v for k, v in item.items() if k != "user_id"} for item in page.get("items", [])
        ]
        return page | {"items": items}

    monkeypatch.setattr(composio, "_answer", without_users)
    assert (await connected().call(*POST))["successful"]


class FakeSlack:
    def __init__(self, user):
        self.user = user

    def call(self, tool, payload):
        return {"successful": True, "data": [self.user, tool, payload], "error": None}


class FakeGmail:
    async def acall(self, tool, payload):
        raise RuntimeError("mailbox full")


def fake_clients(user):
    return {"slack": FakeSlack(user), "gmail": FakeGmail(), "notion": FakeSlack("\ud83d")}


async def test_fake_clients_count_as_connected(toolbox):
    box = toolbox(fake_client_factory=f"{__name__}:fake_clients")
    payload = {"channel": "#finance", "markdown_text": "42"}
    assert (await box.call(*POST))["data"] == ["ada", "SLACK_SEND_MESSAGE", payload]
    assert "mailbox full" in (await box.call("gmail", "gmail_search", {"query": ""}))["error"]
    assert (await box.call("notion", "NOTION_FIND", {}))["data"] == ["?", "NOTION_FIND", {}]
    denying = toolbox(fake_client_factory=f"{__name__}:fake_clients", deny_tools=["*FIND"])
    assert (await denying.call("notion", "NOTION_FIND", {}))["outcome"] == "refused"
    with pytest.raises(InvalidInput, match="MCP_FAKE_CLIENT_FACTORY"):
        await toolbox(fake_client_factory="no_such_module:make").servers()


def test_the_commands(composio, home):
    browser = {"BROWSER": BROWSER}
    connect = run_cli(home, "connect", "gmail", env=browser, **composio.settings)
    assert "Connected gmail for dev-local" in connect.stdout, connect.stderr
    assert [account["status"] for account in composio.accounts.values()] == ["ACTIVE"]
    assert "Disconnected" in run_cli_here(home, "disconnect", "gmail", **composio.settings).stdout
    assert not composio.accounts
