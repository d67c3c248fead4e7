"""What a call gives back, and how it passes the gate."""

import asyncio
import base64
import gzip
import json
import threading
from urllib.parse import quote

import pytest

from runwright import Decision
from tests.approvals.support import waiting
from tests.openapi.support import HANG_UP, KEY, TEXT, operation, record, reply, spec
from tests.saved.support import run, save
from tests.support.ports import free_port
from tests.support.server import eventually, run_cli
from tests.support.timing import skip_ahead

pytestmark = pytest.mark.anyio

PROMISE = {"200": {"content": {"application/json": {"schema": record("id", id=TEXT)}}}}
FILE = {"200": {"content": {"text/csv": {"schema": {"type": "string", "format": "binary"}}}}}
SHOP = spec(
    {
        "/a": {
            "get": operation("look", responses=PROMISE),
            "post": operation("post", body=record(text=TEXT)),
        },
        "/export": {"get": operation("export", responses=FILE)},
        "/revoke": {"get": operation("auth.revoke")},
        "/find": {"post": operation("find")},
    }
)


async def test_a_reply_is_given_whatever_the_spec_promised(shop, service):
    shop.open(SHOP)
    image = {"base64": "/wA=", "content_type": "image/png", "filename": "é.png"}
    named = "attachment; filename*=UTF-8''..%2F%C3%A9.png"
    for scripted, data in [
        (reply([1, None]), [1, None]),
        (reply(b'{"id": 1}', content_type="text/plain"), {"id": 1}),
        (reply(b"{broken", content_type="application/json"), "{broken"),
        (reply(b'["\\ud83d", NaN]', content_type="application/json"), ["?", None]),
        (reply(b'[1e999, "NaN"]', content_type="application/json"), [None, "NaN"]),
        (reply(b"caf\xe9", content_type="text/plain; charset=latin-1"), "café"),
        (reply(gzip.compress(b"[1]"), content_encoding="gzip"), [1]),
        (reply(b"\xff\0", content_type="image/png", content_disposition=named), image),
        (reply(b"", 204), None),
    ]:
        service.replies["/a"] = scripted
        result = await shop.call("look")
        assert (result["successful"], result["data"], result["status"]) == (True, data, scripted[0])
        assert "date" in result["headers"]
    service.replies["/export"] = reply(b"a,b", content_type="text/csv")
    assert (await shop.call("export"))["data"] == {"base64": "YSxi", "content_type": "text/csv"}


async def test_an_error_has_the_status_and_the_services_words(shop, service):
    shop.open(SHOP)
    service.replies["/a"] = reply({"message": "Slow down"}, 429, retry_after="7")
    result = await shop.call("post")
    assert (result["outcome"], result["status"]) == ("failed", 429)
    assert result["data"] == {"message": "Slow down"}
    assert result["error"] == ('HTTP 429 Too Many Requests from POST /a: {"message": "Slow down"}')
    assert result["headers"]["retry-after"] == "7"
    page = b"<style>p {}</style><h1>Not here</h1>"
    service.replies["/a"] = reply(page, 404, content_type="text/html")
    assert (await shop.call("look"))["error"].endswith("GET /a: Not here")
    assert len(service.seen) == 2


async def test_a_write_is_sent_once_and_a_lost_answer_is_unknown(shop, service):
    shop.open(SHOP, settings={"tool_result_limit": 2000})
    cut_off = (201, {"content-length": 100}, b"{")
    too_large = reply(gzip.compress(b" " * 10**6), content_encoding="gzip")
    for scripted, of_write, of_read in [
        (HANG_UP, "unknown", "unknown"),
        (reply(status=502), "unknown", "failed"),
        (reply(status=504), "unknown", "failed"),
        (reply(status=500), "failed", "failed"),
        (cut_off, "ok", "failed"),
        (too_large, "ok", "failed"),
    ]:
        service.replies["/a"] = scripted
        service.seen.clear()
        result = await shop.call("post")
        assert (result["outcome"], len(service.seen)) == (of_write, 1)
        assert of_write != "ok" or "its reply is lost" in result["logs"][0]
        assert (await shop.call("look"))["outcome"] == of_read

    ended = threading.Event()
    service.replies["/a"] = lambda _: ended.wait(60) and HANG_UP
    shop.open(settings={"tool_timeout": 60})
    service.seen.clear()
    posting = asyncio.create_task(shop.call("post"))
    await eventually(lambda: service.seen)
    skip_ahead(60)
    result = await posting
    ended.set()
    assert result["outcome"] == "unknown" and "--tool-timeout" in result["error"]
    shop.open(baseUrl=f"http://127.0.0.1:{free_port()}")
    assert "can't be reached" in await shop.refused("post")


async def test_a_redirect_is_followed_only_as_the_same_request_to_the_same_origin(
    shop, service, other_service
):
    shop.open(SHOP, headers={"X-Key": KEY})
    service.replies["/a"] = reply(status=301, location="/b")
    seen = await shop.sent("look")
    assert (seen.target, seen.headers["x-key"]) == ("/b", KEY)
    for status, outcome in {301: "failed", 302: "unknown", 303: "ok"}.items():
        service.replies["/a"] = reply(status=status, location="/b")
        assert (await shop.call("post"))["outcome"] == outcome
        assert service.seen[-1].target == "/a"
    service.replies["/a"] = reply(status=307, location="/b")
    seen = await shop.sent("post", text="hi")
    assert (seen.method, seen.target, seen.json) == ("POST", "/b", {"text": "hi"})

    service.replies["/a"] = reply(status=307, location=f"{other_service.url}/b")
    for tool in ("look", "post"):
        result = await shop.call(tool)
        assert "was not followed" in result["error"]
        assert result["headers"]["location"] == f"{other_service.url}/b"
    assert not other_service.seen
    service.replies["/a"] = reply(status=307, location="/a")
    assert "was not followed" in (await shop.call("look"))["error"]


async def test_a_key_is_kept_out_of_replies_and_other_values_are_left(shop, service, monkeypatch):
    def store(value):
        assert run_cli(shop.home, "secrets", "set", "SHOP", input=value).returncode == 0

    def echo(status):
        def answer(seen):
            key = seen.headers["x-shop"]
            forms = [key, quote(key, ""), base64.b64encode(key.encode()).decode()]
            others = [service.url, seen.headers["x-version"]]
            body = gzip.compress(json.dumps([*others, *forms]).replace("/", "\\/").encode())
            headers = {"link": f"</a?key={forms[1]}>", "set-cookie": "session=a"}
            return reply(body, status, content_encoding="gzip", **headers)

        return answer

    monkeypatch.setenv("AUTH_URL", service.url)
    store(KEY)
    monkeypatch.setenv("DAY", "2024-01-02")
    headers = {"X-Shop": "${SHOP}", "X-Version": "${DAY}"}
    shop.open(SHOP, baseUrl="${AUTH_URL}", headers=headers)
    for status in (200, 401):
        service.replies["/a"] = echo(status)
        result = await shop.call("look")
        assert service.seen[-1].headers["x-shop"] == KEY and "k3y" not in str(result)
        assert result["data"][:4] == [service.url, "2024-01-02", "***", "***"]
        assert result["data"][4].startswith("*****") and "set-cookie" not in result["headers"]
    assert service.seen[-1].headers["cookie"] is None
    store("a newer key")
    assert (await shop.sent("find")).headers["x-shop"] == "a newer key"


async def test_writes_wait_for_approval_and_the_entry_says_which_are(shop, service):
    shop.open(SHOP, confirmTools=["auth.*"], readOnlyTools=["find"], denyTools=["export"])
    for tool in ("look", "find"):
        assert (await shop.toolbox.call("shop", tool, {}))["successful"]
    assert "denyTools" in await shop.refused("export")
    for tool in ("post", "auth.revoke"):
        service.seen.clear()
        call = asyncio.create_task(shop.toolbox.call("shop", tool, {}))
        [asked] = await waiting(shop.app)
        assert (asked.server, asked.tool, service.seen) == ("shop", tool, [])
        await shop.app.approvals.answer("ada", [asked.id], Decision(), "test")
        assert (await call)["successful"] and len(service.seen) == 1
    latest = (await shop.toolbox.calls())[0]
    assert (latest.tool, latest.status, latest.approval_id) == ("auth.revoke", 200, asked.id)
    assert not await shop.toolbox.only_reads("shop", "auth.revoke")


async def test_a_jobs_next_run_repeats_neither_a_write_nor_one_in_doubt(shop, service):
    code = """
        from sandbox_py import state
        from sandbox_py.servers import shop

        async def main() -> None:
            state["ran"] = True
            found = await shop.find()
            posted = await shop.post(text=f"{len(found['data'])} {found['headers']['x-total']}")
            posted["data"]
    """
    shop.open(SHOP, settings={"confirm": "off"})
    service.replies |= {"/find": reply([{"body": "é"}] * 2, x_total="2"), "/a": reply(status=504)}
    await save(shop.app, "job", code)
    for _ in range(2):
        ended = await run(shop.app, "job")
        assert ended.status == "failed" and "Outcome unknown" in ended.error
    assert [(each.target, each.body) for each in service.seen] == [
        ("/find", b""),
        ("/a", b'{"text":"2 2"}'),
    ]


async def test_a_get_that_the_flag_confirms_is_a_write_and_is_sent_once(shop, service):
    shop.open(SHOP, settings={"confirm_tools": ["shop.auth.*"]})
    await shop.sent("look")
    service.replies["/revoke"] = HANG_UP
    assert (await shop.call("auth.revoke"))["outcome"] == "unknown"
    assert [each.target for each in service.seen] == ["/a", "/revoke"]
    assert not await shop.toolbox.only_reads("shop", "auth.revoke")


async def test_a_write_stays_done_if_its_reply_grows_past_the_limit(shop, service):
    shop.open(SHOP, settings={"tool_result_limit": 2000})
    service.replies["/a"] = reply(b"\xff" * 1900, 201, content_type="application/pdf")
    result = await shop.call("post")
    assert (result["outcome"], result["status"], result["data"]) == ("ok", 201, None)
    assert "over the limit" in result["logs"][0]
    assert "over the limit" in (await shop.call("look"))["error"]


async def test_an_upload_that_is_refused_early_has_the_services_answer(shop):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 9\r\n\r\n1 MB only")
        writer.transport.abort()

    async with await asyncio.start_server(refuse, "127.0.0.1") as server:
        shop.open(SHOP, baseUrl=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        result = await shop.call("post", text="x" * 8_000_000)
    assert result["outcome"] == "failed" and "1 MB only" in result["error"]


async def test_keys_in_unusual_places_stay_out_of_results(shop, service):
    keys = ["in-path-0123456789", "in-query-1", "in-header-2", "in-list-3"]
    schemes = {
        "a": {"type": "apiKey", "in": "query", "name": "appid"},
        "b": {"type": "apiKey", "in": "header", "name": "X-Shop"},
    }
    shop.open(
        SHOP | {"components": {"securitySchemes": schemes}},
        baseUrl=f"{service.url}/bot{keys[0]}/v1?appid={keys[1]}",
        headers={"X-Shop": keys[2], "Authorization": f'Token token="{keys[3]}", realm=a'},
    )
    path, said = f"/bot{keys[0]}/v1/a", " ".join(keys[1:])
    for scripted in (
        reply(f"Cannot GET {path} with {said}", 404, link=f"<?appid={keys[1]}>"),
        reply(said.encode("utf-16"), content_type="text/plain; charset=utf-16"),
    ):
        service.replies[path] = scripted
        result = await shop.call("look")
        assert "*** *** ***" in result["data"] and "in-" not in str(result).replace("plain", "")

    service.replies[path] = reply(status=301, location="/b?page=2")
    assert (await shop.sent("look")).target == f"/b?page=2&appid={keys[1]}"


async def test_a_key_for_this_machine_goes_to_no_proxy(shop, other_service, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", other_service.url)
    shop.open(SHOP, headers={"X-Key": KEY})
    assert (await shop.call("look"))["successful"] and not other_service.seen
