"""`fetch`, which the host carries out, in every jail."""

import hashlib
import json

import pytest
import trustme

from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.work import WorkContext
from tests.network.support import CORE, KEY, cell, plan, record, script
from tests.support.api import CSV, Api

pytestmark = pytest.mark.anyio


async def test_a_cell_a_plan_and_typescript_get_their_data(start, jail, api):
    app = start(sandbox=jail)
    call = "(await fetch(f'{API}/rates', headers=AUTH)).text"
    assert await plan(app, f"return {call}", api=api) == CSV.decode()
    assert (await cell(app, f"print({call}, end='')", api=api)).stdout == CSV.decode()
    code = f"""
        import {{ fetch as hostFetch }} from "runwright";
        const headers: Record<string, string> = {{ "X-Key": process.env.API_KEY! }};
        for (const send of [hostFetch, fetch]) {{
          const reply = await send("{api.url}/redirect?to=/rates", {{ headers }});
          console.log(reply.status, reply.redirected, reply.headers.get("content-type"));
          process.stdout.write(await reply.text());
        }}
    """
    ran = await script(app, code, "cell.ts")
    assert ran.stdout == f"200 true text/csv\n{CSV.decode()}" * 2, ran.stderr


async def test_node_has_the_standard_options_and_errors(app, plain, other):
    code = f"""
        import {{ fetch }} from "runwright";
        const form = new URLSearchParams({{ a: "é" }});
        const echo = await fetch("{plain.url}/echo", {{ method: "POST", body: form }});
        console.log((await echo.json()).body, (await fetch("{plain.url}/status?code=204")).status);
        await fetch("{other.url}").catch((error) => console.log(error.name, error.outcome));
        const signal = AbortSignal.timeout(50);
        await fetch("{plain.url}/hold", {{ signal }}).catch((error) => console.log(error.name));
    """
    ran = await script(app, code)
    assert ran.stdout == "a=%C3%A9 204\nTypeError refused\nTimeoutError\n", ran.stderr


async def test_the_options_shape_the_request(app, plain, monkeypatch):
    monkeypatch.setattr("runwright.transport.upstream.IDLE_SECONDS_FOR_WRITES", 30)
    code = """
        calls = [
            dict(params={"q": "a b&c", "on": True, "no": None, "n": [1, 2]}),
            dict(json={"é": 1}),
            dict(data={"a": "1 2"}, method="put"),
            dict(content="text", headers=[("content-type", "text/plain")], auth=("ada", "pw")),
        ]
        echoes = [(await fetch(f"{PLAIN}/echo?x=1#part", **each)).json() for each in calls]
        head = await fetch(f"{PLAIN}/rates", method="HEAD")
        packed, missing = await fetch(f"{PLAIN}/packed"), await fetch(f"{PLAIN}/nothing")
        assert missing.status == 404
        digest = await fetch(f"{PLAIN}/digest", content=bytes(range(256)) * 8000)
        length = head.headers["Content-Length"]
        return echoes, [length, head.text, packed.text, missing.ok, digest.text]
    """
    (query, as_json, form, text), rest = await plan(app, code, plain=plain)
    assert (query["method"], query["target"]) == ("GET", "/echo?x=1&q=a+b%26c&on=true&n=1&n=2")
    assert (as_json["method"], json.loads(as_json["body"])) == ("POST", {"é": 1})
    assert as_json["headers"]["Content-Type"] == "application/json"
    assert (form["method"], form["body"]) == ("PUT", "a=1+2")
    assert (text["body"], text["login"]) == ("text", "pw")
    digest = hashlib.sha256(bytes(range(256)) * 8000).hexdigest()
    assert rest == [str(len(CSV)), "", CSV.decode(), False, digest]
    assert plain.connections <= 1


async def test_the_key_is_swapped_in_headers_and_the_query_only(app, api):
    code = """
        ways = [dict(headers=AUTH), dict(auth=("ada", KEY)), dict(params={"key": KEY}), {}]
        statuses = [(await fetch(f"{API}/rates", **way)).status for way in ways]
        statuses.append((await fetch(API.replace("//", f"//ada:{KEY}@") + "/rates")).status)
        await fetch(f"{API}/digest/{KEY}", headers=AUTH, content=KEY)
        return KEY, statuses
    """
    placeholder, statuses = await plan(app, code, api=api)
    assert statuses == [200, 200, 200, 401, 200]
    assert CORE not in placeholder
    assert (api.seen[-1].target, api.seen[-1].body) == (
        f"/digest/{placeholder}",
        placeholder.encode(),
    )


async def test_a_placeholder_goes_to_no_other_host(start, api, other):
    code = """
        ways = [dict(headers=AUTH), dict(auth=(KEY, "")), dict(params={"k": KEY}), dict(json=KEY)]
        return [await failure(f"{OTHER}/rates", **way) for way in ways]
    """
    app = start(allow_host=[other.host])
    for refusal in await plan(app, code, other=other):
        assert refusal.startswith(f"refused: API_KEY may be sent only to {api.host}.")
        assert f"--secret API_KEY@{other.host}" in refusal
    assert other.connections == 0

    code = "return await failure(f'{API}/redirect?to={OTHER}/rates', headers={'X-Key': KEY})"
    assert await plan(app, code, api=api, other=other) == 200
    assert "X-Key" not in other.seen[0].headers


async def test_a_key_goes_only_to_a_verified_host(make_app, authority):
    with (
        Api(KEY, trustme.CA()) as stranger,
        Api(KEY, authority, names=["api.test"]) as misnamed,
        Api(KEY) as local,
    ):
        app = make_app(secret=[f"API_KEY@{each.host}" for each in (stranger, misnamed, local)])
        code = "return [await failure(f'{url}/rates', headers=AUTH) for url in (A, B, C)]"
        *refusals, status = await plan(app, code, a=stranger, b=misnamed, c=local)
    assert all(each.startswith("refused") and "certificate" in each for each in refusals)
    assert (stranger.seen, misnamed.seen, status) == ([], [], 200)


async def test_a_secret_can_be_limited_to_users(start, api):
    app = start(secret=[f"API_KEY@{api.host} for Ada"], allow_host=[api.host])
    code = "return KEY, await failure(f'{API}/rates', headers=AUTH)"
    placeholder, status = await plan(app, code, api=api)
    assert (status, await plan(app, code, "bo", api=api)) == (200, [None, 401])
    code = f"return await failure(API, headers={{'X-Key': {placeholder!r}}})"
    assert "limits API_KEY to other users" in await plan(app, code, "bo", api=api)
    assert len(api.seen) == 2


@pytest.mark.parametrize(
    ("value", "told"),
    [(f" {KEY}\r\n", "200"), ("", "has no such variable"), (f"{KEY}\nmore", "one line")],
)
async def test_a_variable_as_people_set_it(start, api, monkeypatch, value, told):
    monkeypatch.setenv("API_KEY", value)
    answer = str(await plan(start(), "return await failure(API + '/rates', headers=AUTH)", api=api))
    assert told in answer and CORE not in answer


async def test_a_host_that_is_not_listed_sees_no_connection(start, jail, api, other):
    code = """
        by_name = OTHER.replace("127.0.0.1", "localhost")
        urls = [OTHER, by_name, f"{API}/redirect?to={OTHER}", f"{API}/redirect?to={by_name}"]
        return [await failure(url, headers=AUTH if API in url else {}) for url in urls]
    """
    refusals = await plan(start(sandbox=jail), code, api=api, other=other)
    assert [each.partition(":")[0] for each in refusals] == ["refused"] * 2 + ["failed"] * 2
    hosts = [other.host, f"localhost:{other.server_port}"] * 2
    assert all(f"--allow-host {host}." in each for host, each in zip(hosts, refusals, strict=True))
    assert other.connections == 0


async def test_a_name_for_a_private_address_needs_that_address_listed(make_app, other):
    name = f"localhost:{other.server_port}"
    code = f"return await failure('https://{name}/rates')"
    refusal = await plan(make_app(allow_host=[name]), code)
    assert "private address" in refusal and f"--allow-host {other.host}" in refusal
    assert other.connections == 0
    assert await plan(make_app(allow_host=[name, other.host]), code) == 200


async def test_with_no_grant_the_refusal_names_the_flag(make_app, plain):
    code = "return await failure(f'{PLAIN}/rates')"
    assert f"--allow-host {plain.host}" in await plan(make_app(), code, plain=plain)
    assert await plan(make_app(allow_network=True), code, plain=plain) == 200


async def test_a_saved_tools_uses_narrow_the_hosts(start, plain, other):
    app = start(allow_host=[plain.host, other.host])
    rights = Rights.of(app.settings).inside_tool("rates", [f"host:{plain.host}"], None)
    code = "return [await failure(f'{url}/rates') for url in (PLAIN, OTHER)]"
    with WorkContext(rights=rights).entered():
        status, refusal = await plan(app, code, plain=plain, other=other)
    assert (status, other.connections) == (200, 0)
    assert "`uses`" in refusal
    check = await app.sandbox.run_plan(
        f"from sandbox_py import fetch\nawait fetch({plain.url!r})", broker=Broker("ada")
    )
    assert "not offered" in check.error and len(plain.seen) == 1


async def test_redirects_follow_the_usual_rules(app, plain):
    code = """
        url = f"{PLAIN}/redirect?to=/echo&code="
        echoes = [(await fetch(url + code, content="x")).json() for code in ("302", "303", "307")]
        kept = await fetch(url + "301", follow_redirects=False)
        endless = await failure(f"{PLAIN}/loop")
        bad = await failure(f"{PLAIN}/redirect?to=file:///a")
        return [e["method"] + e["body"] for e in echoes], kept.headers["location"], endless, bad
    """
    methods, location, endless, bad = await plan(app, code, plain=plain)
    assert (methods, location) == (["GET", "GET", "POSTx"], "/echo")
    assert "at most 20 redirects" in endless and "starts with https://" in bad


async def test_a_bad_request_is_refused_with_its_cause(app, plain):
    code = """
        return [
            await failure("rates"),
            await failure("http://"),
            await failure(PLAIN + "0000"),
            await failure(PLAIN + "/a\\r\\nX: y"),
            await failure(PLAIN, headers={"X": "a\\r\\nY: b"}),
            await failure(PLAIN, headers={"X": "a" * 70000}),
            await failure(PLAIN, method="GET /x"),
            await failure(PLAIN, method="connect"),
            await failure(PLAIN, headers={"Upgrade": "websocket"}),
            await failure(PLAIN, timeout=-1),
        ]
    """
    refusals = await plan(app, code, plain=plain)
    causes = ["https://", "https://", "Bad URL", "Bad URL", "header", "at most", "method"]
    causes += ["tunnels", "WebSockets", "timeout"]
    for refusal, cause in zip(refusals, causes, strict=True):
        assert refusal.startswith("refused") and cause in refusal
    assert plain.connections == 0


async def test_a_write_with_no_answer_is_unknown_and_sent_once(app, plain):
    code = """
        await fetch(f"{PLAIN}/last")
        return [
            await failure(f"{PLAIN}/rates"),
            await failure(f"{PLAIN}/hang_up", content="a"),
            await failure(f"{PLAIN}/hold", content="b", timeout=0.3),
            await failure(f"{PLAIN}/hang_up"),
            await failure(f"{PLAIN}/cut", content="c"),
        ]
    """
    status, *failures = await plan(app, code, "grace", plain=plain)
    assert status == 200
    assert [each.partition(":")[0] for each in failures] == ["unknown", "unknown", "failed", "ok"]
    assert plain.writes == [b"a", b"b", b"c"]
    writes = [each[2:] for each in await record(app, "grace") if each[1] == "POST"]
    assert writes == [(None, "unknown"), (None, "unknown"), (200, "ok")]


async def test_limits_name_their_flags(start, plain):
    limits = {"http_size_limit": 3_000_000, "message_limit": 2**20, "http_timeout": 0.5}
    code = """
        paths = ["large?megabytes=4", "large?megabytes=2&chunked=1", "hold"]
        return [await failure(f"{PLAIN}/{path}") for path in paths]
    """
    failures = await plan(start(**limits), code, plain=plain)
    for failure, name in zip(failures, limits, strict=True):
        assert f"--{name.replace('_', '-')}" in failure
