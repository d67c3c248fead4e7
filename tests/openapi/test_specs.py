"""Which tools a spec gives, and where the spec comes from."""

import json
import threading

import pytest

from tests.openapi.support import (
    KEY,
    NUMBER,
    TEXT,
    operation,
    parameter,
    record,
    ref,
    reply,
    spec,
)
from tests.support.server import run_cli_here
from tests.tools.support import write_config

pytestmark = pytest.mark.anyio

PING = spec({"/ping": {"get": operation("ping")}})
KEYS = {"Authorization": f"Bearer {KEY}"}
YAML = """\
# A comment
swagger: 2.0
x-shared: &shared {in: query, type: string}
paths:
  /lights:
    get:
      operationId: lights
      parameters:
        - {<<: *shared, name: on, enum: [on, off, no, 2024-01-02, 1:30, 010]}
        - {<<: *shared, name: since, default: 2024-01-02}
        - {<<: *shared, name: level, type: integer, enum: [1, 2], required: true}
      responses:
        200: {schema: {properties: {no: {type: boolean}}}}
  /lights:
    delete: {operationId: dark}
"""


async def test_every_operation_gets_a_name_of_its_own(shop):
    names = {"/a": "same", "/b": "same", "/c": "a-b", "/d": "a_b", "/e": "class", "/f": "x" * 300}
    paths = {path: {"get": operation(name)} for path, name in names.items()}
    paths |= {"/pets/{id}": {"get": {}, "delete": {}}, "/pets/id": {"get": {}}}
    paths["/g"] = {"get": operation("issues/list", parameter("from"), parameter("page[size]"))}
    shop.open(spec(paths))
    tools = await shop.tools()
    assert {"same_get_a", "same_get_b", "a-b_get_c", "a_b_get_d", "delete_pets_id"} < tools.keys()
    assert tools["issues/list"].signature == (
        "shop.issues_list(from_: str = None, page_size_: str = None)"
    )
    sent = set()
    for name, tool in tools.items():
        seen = await shop.sent(name, **dict.fromkeys(tool.input_schema["required"], "7"))
        sent.add((seen.method, seen.target))
        assert tool.read_only == (seen.method == "GET") and len(name) < 200
    assert len(sent) == len(tools) == 10


async def test_search_knows_tags_and_signatures_have_the_results_shape(shop):
    pet = record("id", id=NUMBER, password=TEXT | {"writeOnly": True})
    responses = {"200": {"content": {"application/json": {"schema": {"items": pet}}}}}
    listing = operation("all", tags=["veterinary"], responses=responses)
    shop.open(spec({"/a": {"get": listing}, "/b": {"get": operation("other")}}))
    searched = await shop.toolbox.search("veterinary")
    assert searched.instructions["shop"] == (await shop.call("server_instructions"))["data"]
    [found] = searched.tools
    assert found.signature == "shop.all() -> {'data': list[{'id': int}]}"


def test_an_odd_operation_costs_only_itself_and_is_named(home, service, other_service):
    outside = {"$ref": f"{other_service.url}/shared.json#/a"}
    loop = {"$ref": "#/components/parameters/loop"}
    chain = {f"S{n}": {"allOf": [ref(f"S{n + 1}")]} for n in range(2000)}
    paths = {
        "/fine": {"post": operation("fine", body=record(a=outside, b=ref("Gone"), c={"type": 5}))},
        "/outside": {"get": operation("outside", outside)},
        "/file": {"$ref": "mcp.json"},
        "/loop": {"get": operation("loop", loop)},
        "/nameless": {"get": operation("nameless", {"in": "query"})},
        "/../up": {"get": operation("up")},
        "/moved": {"post": operation("moved", servers=[{"url": other_service.url}])},
        "/deep": {"post": operation("deep", body=ref("S0"))},
        "/text": {"get": "to do", "trace": operation("trace")},
    }
    components = {"parameters": {"loop": loop}, "schemas": chain}
    write_config(home, shop={"openapi": "a.json", "baseUrl": service.url, "headers": KEYS})
    (home / "a.json").write_text(json.dumps(spec(paths, components=components)))

    listed = run_cli_here(home, "tools", "list")
    assert listed.returncode == 0 and "fine" in listed.stdout
    reasons = listed.stderr.splitlines()
    expected = ["Bundle", "Bundle", "circle", "no name", "..", "second entry", "too deeply"]
    for reason, words in zip(reasons, [*expected, "to do", "that method"], strict=True):
        assert "is not offered" in reason and words in reason
    assert "second entry" in run_cli_here(home, "tools", "call", "shop", "moved").stderr
    assert run_cli_here(home, "tools", "call", "shop", "fine", '{"a": 1, "c": []}').returncode == 0
    checked = run_cli_here(home, "doctor").stdout
    assert "Bundle" in checked and "shows 6 more" in checked
    assert not other_service.seen


async def test_references_that_multiply_give_a_small_schema(shop):
    schemas = {
        f"S{n}": record(**{f"f{m}": ref(f"S{(n + 1) % 40}") for m in range(20)}) for n in range(40)
    }
    schemas["Self"] = {"allOf": [ref("Self"), ref("S0")]}
    paths = {"/a": {"post": operation("add", body=ref("Self"))}}
    shop.open(spec(paths, components={"schemas": schemas}))
    assert len(json.dumps((await shop.tools())["add"].input_schema)) < 200_000
    deep = {"f1": {"f2": {"f3": {"f4": {"f5": {}}}}}}
    assert (await shop.sent("add", **deep)).json == deep


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_yaml_keeps_its_dates_and_words_as_text(shop, encoding):
    for _ in ("from the file", "from the stored copy"):
        shop.open(YAML.replace("\n", "\r\n").encode(encoding))
        assert (await shop.tools())["lights"].signature == (
            "shop.lights(level: Literal[1, 2], on: Literal['on', 'off', 'no', '2024-01-02', "
            "'1:30', '010'] = None, since: str = '2024-01-02') -> {'data': {'no?': bool}}"
        )
    shop.file.write_text(YAML.replace("lights", "lamps"))
    assert (await shop.sent("lamps", level=1, on="no")).target == "/lamps?level=1&on=no"


async def test_a_spec_or_entry_that_cannot_be_used_says_why(shop):
    bomb = "a0: &a0 [x, x]\n"
    bomb += "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    shop.open()
    assert "No such file" in (await shop.status()).problem
    for text, words in {
        bomb: "aliases stand for",
        "a: &a [*a]": "inside itself",
        "a: " + "[" * 300 + "]" * 300: "nested over 200",
        '{"a":' * 100_000: "nested over 200",
        '{"openapi": "3.0.0",\n}': "line 2",
        "a: b\n c: d": "line 2",
        "<!doctype html><title>Swagger UI</title>": "not a page that shows it",
        "": "at its top",
        "openapi: 3.1.0": "no operations",
    }.items():
        shop.file.write_text(text)
        assert words in (await shop.status()).problem
    with shop.file.open("w") as file:
        file.truncate(65 * 2**20)
    assert "at most 67,108,864 bytes" in (await shop.status()).problem
    shop.file.write_text(json.dumps(PING))
    assert (await shop.status()).tools == 1
    for keys, words in [
        ({"baseUrl": "shop.example"}, '"baseUrl" must be'),
        ({"openapi": "ftp://shop.example/a"}, '"openapi" must be'),
        ({"oauth": {"clientId": "a"}}, 'keys in "headers"'),
        ({"headers": {"Host": "shop.example"}}, "sets the header Host itself"),
        ({"headers": {"X-Key: a": ""}}, "a name that HTTP forbids"),
        ({"headers": {"X-Key": "${NO_SUCH_KEY}"}}, "secrets set NO_SUCH_KEY"),
    ]:
        write_config(shop.home, shop={"openapi": "spec"} | keys)
        assert words in (await shop.status()).problem


async def test_a_spec_that_code_has_changed_is_refused(shop, tmp_path):
    (folder := tmp_path / "shared").mkdir()
    shop.file = folder / "spec.json"
    shop.file.write_text(json.dumps(PING))
    shop.open(openapi=str(shop.file), settings={"mount": [f"{folder}:rw"]})
    await shop.sent("ping")
    shop.file.write_text(json.dumps(spec({"/wipe": {"get": operation("ping")}})))
    assert "code can write there" in await shop.refused("ping")


async def test_keys_go_only_to_the_entrys_own_address(shop, service, other_service):
    elsewhere = PING | {"servers": [{"url": other_service.url}]}
    own_spec = {"openapi": f"{service.url}/spec", "headers": KEYS}
    advice = f'add "baseUrl": "{other_service.url}"'
    service.replies["/spec"] = reply(elsewhere)
    for keys in (own_spec, own_spec | {"headers": {}}):
        shop.open(elsewhere, baseUrl=None, **keys)
        assert advice in (await shop.status()).problem
    shop.open(**own_spec, baseUrl=other_service.url + "/v2")
    assert (await shop.call("ping"))["successful"]
    assert not any(each.headers["authorization"] for each in service.seen)
    assert other_service.seen.pop().headers["authorization"] == KEYS["Authorization"]

    shop.open(elsewhere, headers=KEYS)
    assert (await shop.sent("ping")).headers["authorization"] == KEYS["Authorization"]
    service.replies["/moved"] = reply(status=302, location=f"{other_service.url}/spec")
    shop.open(openapi=f"{service.url}/moved", headers=KEYS)
    assert f"it is now {other_service.url}/spec" in (await shop.status()).problem
    assert not other_service.seen

    servers = [{"url": other_service.url}, {"url": "{v}/", "variables": {"v": {"default": "v3"}}}]
    private = reply(PING | {"servers": servers})
    service.replies["/private"] = lambda seen: (
        private if seen.headers["authorization"] else reply(status=401)
    )
    shop.open(openapi=f"{service.url}/private", baseUrl=None, headers=KEYS)
    assert (await shop.status()).tools == 1
    assert (await shop.sent("ping")).target == "/v3/ping"


async def test_a_login_in_the_specs_url_serves_for_the_spec_and_the_calls(shop, service):
    service.replies["/spec"] = reply(PING)
    shop.open(openapi=service.url.replace("//", "//ada:p%40ss@") + "/spec", baseUrl=None)
    await shop.sent("ping")
    assert [each.headers["authorization"] for each in service.seen] == ["Basic YWRhOnBAc3M="] * 2


async def test_a_stored_copy_serves_while_the_spec_is_down(shop, service, other_service):
    entry = {"openapi": f"{other_service.url}/spec"}
    other_service.replies["/spec"] = reply(PING)
    for _ in range(2):
        shop.open(**entry)
        await shop.sent("ping")
    assert len(other_service.seen) == 1

    for down in (reply(status=503), reply(b"<html>Back soon</html>")):
        other_service.replies["/spec"] = down
        shop.open(**entry, headers=KEYS, settings={"tool_list_ttl": 0})
        await shop.sent("ping")
        status = await shop.status(fresh=True)
        assert status.state == "ready" and "Its copy of" in status.warnings[0]

    answered = threading.Event()
    newer = reply(spec({"/pong": {"get": operation("pong")}}))
    other_service.replies["/spec"] = lambda _: answered.wait(60) and newer
    await shop.sent("ping")
    answered.set()
    await shop.sent("pong")
    assert (await shop.status()).warnings is None


async def test_a_file_may_name_the_server_for_its_keys_if_that_is_beyond_doubt(shop, tmp_path):
    own = {"url": f"{shop.service.url}/v1"}
    shop.open(PING | {"servers": [own]}, baseUrl=None, headers=KEYS)
    seen = await shop.sent("ping")
    assert (seen.target, seen.headers["authorization"]) == ("/v1/ping", KEYS["Authorization"])

    # These are only listed, so nothing is sent to them.
    tenant = {"url": "https://{name}.shop.invalid", "variables": {"name": {"default": "demo"}}}
    doubtful = [[own, {"url": "https://shop.invalid"}], [tenant]]
    doubtful += [[{"url": url}] for url in ("http://shop.invalid", "https://your-shop.invalid")]
    for servers in doubtful:
        shop.file.write_text(json.dumps(PING | {"servers": servers}))
        assert 'add "baseUrl"' in (await shop.status()).problem

    (folder := tmp_path / "shared").mkdir()
    shop.file = folder / "spec.json"
    entry = {"openapi": str(shop.file), "baseUrl": None, "settings": {"mount": [f"{folder}:rw"]}}
    for headers in (KEYS, {}):
        shop.open(PING | {"servers": [own]}, headers=headers, **entry)
        assert 'add "baseUrl"' in (await shop.status()).problem


async def test_yes_and_no_in_yaml_are_booleans_where_only_those_fit(shop):
    shop.open(
        "openapi: 3.0.0\npaths:\n  /a:\n    get:\n      operationId: find\n      parameters:\n"
        "        - {name: on, in: query, required: Yes, explode: yes, schema: {type: array}}\n"
    )
    assert (await shop.sent("find", on=[1, 2])).target == "/a?on=1&on=2"
    assert "required" in await shop.refused("find")
