"""A failed call's error has the server's own reason, wherever the server put it."""

import json

import pytest

from runwright.testing.composio import ComposioStandIn
from runwright.tools.composio.gateway import reply_of
from tests.tools.support import puppet
from tests.tools.test_http_answers import url  # noqa: F401

pytestmark = pytest.mark.anyio

REASON = "no such order"


async def test_in_a_tools_result(toolbox):
    box = toolbox({"odd": puppet(tools=["raw"])}, confirm="off")
    blank = [{"type": "text", "text": " "}]
    for result, error in [
        ({"structuredContent": {"error": {"message": REASON}}}, REASON),
        (
            {"structuredContent": {"code": 7, "why": "é"}, "content": blank},
            '{"code": 7, "why": "é"}',
        ),
        ({"structuredContent": {"code": 7}, "content": [{"type": "text", "text": REASON}]}, REASON),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": REASON}}]}, REASON),
        ({"error": REASON}, REASON),
        ({"structuredContent": {}}, "The tool failed, with no reason."),
    ]:
        called = await box.call("odd", "raw", {"result": result | {"isError": True}})
        assert (called["outcome"], called["error"]) == ("failed", error)
        assert called["data"] == result.get("structuredContent")


async def test_in_an_error_of_json_rpc_or_http(toolbox, url):  # noqa: F811
    entry = {"type": "http", "url": url, "headers": {"X-Key": "hunter2-hunter2"}}
    box = toolbox({"odd": entry}, confirm="off")
    said = {"detail": f"{REASON} for hunter2-hunter2"}
    rpc = {"jsonrpc": "2.0", "id": None, "error": {"code": -32603, "message": "Oops", "data": said}}
    cases = [(500, rpc, "failed"), (500, said, "unknown"), (503, said, "unknown")]
    cases += [(status, said, "refused") for status in (400, 403, 422, 429)]
    for status, body, outcome in cases:
        result = await box.call("odd", "answer", {"status": status, "body": json.dumps(body)})
        assert result["outcome"] == outcome and f"{REASON} for ***" in result["error"], result


def test_in_the_data_of_composios_answer():
    assert (
        reply_of({"successful": False, "error": None, "data": {"message": REASON}}).error == REASON
    )


async def test_disconnecting_revokes_every_grant_of_that_user(make_app):
    with ComposioStandIn() as composio:
        own = {composio.connect("ada", "slack") for _ in range(2)}
        composio.connect("bob", "slack")
        assert await make_app(**composio.settings).tools.providers.disconnect("ada", "slack")
        assert set(composio.revoked) == own
