"""How a call's arguments become a request."""

import base64
from urllib.parse import parse_qsl, unquote

import pytest

from tests.openapi.support import KEY, NUMBER, TEXT, operation, parameter, record, ref, spec

pytestmark = pytest.mark.anyio

PNG = b"\x89PNG\r\n\x00\xff"
BINARY = {"type": "string", "format": "binary"}
VALUES = ("red", ["red", "blue"], {"R": 1, "G": 2})
STYLES = {
    ("path", "simple", False): ("red", "red,blue", "R,1,G,2"),
    ("path", "simple", True): ("red", "red,blue", "R=1,G=2"),
    ("path", "label", False): (".red", ".red,blue", ".R,1,G,2"),
    ("path", "label", True): (".red", ".red.blue", ".R=1.G=2"),
    ("path", "matrix", False): (";c=red", ";c=red,blue", ";c=R,1,G,2"),
    ("path", "matrix", True): (";c=red", ";c=red;c=blue", ";R=1;G=2"),
    ("query", "form", False): ("c=red", "c=red,blue", "c=R,1,G,2"),
    ("query", "form", True): ("c=red", "c=red&c=blue", "R=1&G=2"),
    ("query", "spaceDelimited", False): ("c=red", "c=red%20blue", "c=R%201%20G%202"),
    ("query", "pipeDelimited", False): ("c=red", "c=red%7Cblue", "c=R%7C1%7CG%7C2"),
    ("query", "deepObject", True): ("c=red", "c%5B0%5D=red&c%5B1%5D=blue", "c%5BR%5D=1&c%5BG%5D=2"),
    ("header", "simple", False): ("red", "red,blue", "R,1,G,2"),
    ("header", "simple", True): ("red", "red,blue", "R=1,G=2"),
    ("cookie", "form", False): ("c=red", "c=red,blue", "c=R,1,G,2"),
}


async def test_each_style_writes_texts_lists_and_objects(shop):
    paths = {}
    for number, (location, style, explode) in enumerate(STYLES):
        given = parameter("c", location, {}, style=style, explode=explode)
        path = f"/{number}/{{c}}" if location == "path" else f"/{number}"
        paths[path] = {"get": operation(f"op{number}", given)}
    shop.open(spec(paths))
    for number, ((location, *style), expected) in enumerate(STYLES.items()):
        requests = [await shop.sent(f"op{number}", c=value) for value in VALUES]
        found = [
            each.headers["c"] or each.headers["cookie"] or each.target[len(f"/{number}/") :]
            for each in requests
        ]
        assert found == list(expected), (location, style)


async def test_a_value_cannot_change_the_path_the_query_or_a_header(shop, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY.replace("+", ""))
    given = [
        *(parameter("q"), parameter("next", allowReserved=True), parameter("filter", schema={})),
        *(parameter("X-Note", "header"), parameter("theme", "cookie")),
        *(parameter("Host", "header"), parameter("X-Key", "header", required=True)),
        parameter("api_key", required=True),
        {"name": "where", "in": "query", "content": {"application/json": {"schema": {}}}},
    ]
    paths = {"/files/{name}/meta": {"get": operation("read", *given)}}
    paths["@other.example/{a}{b}"] = {"get": operation("odd")}
    keys = {"X-Key": "${SHOP_KEY}", "Cookie": "session=abcdefgh"}
    shop.open(spec(paths), baseUrl=f"{shop.service.url}/v1/?api_key=12345678", headers=keys)

    text = "a/b?c=d&e#f %2F+é;{name}"
    seen = await shop.sent("read", name=text, q=text, next=text, theme=text, where={"a": [True]})
    path, _, query = seen.target.partition("?")
    assert [*map(unquote, path.split("/"))] == ["", "v1", "files", text, "meta"]
    pairs = [("q", text), ("next", text), ("where", '{"a":[true]}'), ("api_key", "12345678")]
    assert parse_qsl(query) == pairs and "next=a/b?c" in query
    cookies = [*map(unquote, seen.headers["cookie"].split("; "))]
    assert cookies == ["session=abcdefgh", f"theme={text}"]
    assert (await shop.sent("read", name="a", theme="b+/=")).headers["cookie"].endswith("=b+/=")
    assert (await shop.sent("odd", a="x", b="y")).target.startswith("/v1/@other.example/xy?")

    for name in ("", ".", "..", "../admin", "a/../..", "..\\admin", "%2e%2e", "..;x"):
        assert "path" in await shop.refused("read", name=name)
    assert "path" in await shop.refused("odd", a=".", b=".")
    assert "one line" in await shop.refused("read", name="a", **{"X-Note": "a\r\nX-Key: b"})
    for name in ("Host", "X-Key", "api_key"):
        assert "was unexpected" in await shop.refused("read", name="a", **{name: "b"})
    assert "set by the server's entry" in await shop.refused(
        "read", name="a", filter={"api_key": 1}
    )
    assert "confirmTools" in await shop.refused("read", name="a", filter={"_method": "DELETE"})
    assert "confirmTools" in await shop.refused("read", name="a", filter={"query": "mutation{a}"})
    assert "URL would be over" in await shop.refused("read", name="a", q="x" * 70_000)


async def test_a_bodys_fields_are_arguments_beside_the_parameters(shop):
    schemas = {
        "Base": record("id", "name", id=NUMBER | {"readOnly": True}, name=TEXT),
        "Pet": {
            "allOf": [
                ref("Base"),
                record(tag=TEXT | {"nullable": True, "enum": ["a"]}, parent=ref("Pet"), body=TEXT),
            ]
        },
    }
    clashing = [parameter("name", "path"), parameter("name"), parameter("dry", schema={})]
    card, bank = record("kind", "card", kind=TEXT, card=TEXT), record("kind", kind=TEXT, iban=TEXT)
    optional = {"content": {"application/json": {"schema": record("a", a=TEXT, b=TEXT)}}}
    paths = {
        "/pets/{name}": {"put": operation("put", *clashing, body=ref("Pet"))},
        "/pay": {"post": operation("pay", body={"oneOf": [card, bank]})},
        "/list": {"post": operation("list", body={"type": "array", "items": NUMBER})},
        "/any": {"post": operation("any", body={"type": "object"})},
        "/either": {"post": operation("either", body={"oneOf": [card, TEXT]})},
        "/open": {"post": operation("open", body=record(a=TEXT) | {"additionalProperties": True})},
        "/maybe": {"post": operation("maybe", requestBody=optional)},
        "/patch": {"patch": operation("patch", body=card, media="application/merge-patch+json")},
    }
    shop.open(spec(paths, components={"schemas": schemas}))

    signature = (await shop.tools())["put"].signature
    assert signature.startswith("shop.put(name: str, body_name: str, query_name: str = None,")
    parent = {"name": "c", "parent": {"name": "d"}}
    given = {"body_name": "b", "query_name": "q", "dry": True, "tag": None, "body": None}
    seen = await shop.sent("put", name="a", parent=parent, **given)
    assert seen.target == "/pets/a?name=q&dry=true"
    assert seen.json == {"name": "b", "tag": None, "parent": parent}
    assert "'id' was unexpected" in await shop.refused("put", name="a", body_name="b", id=1)
    assert "'name' is a required" in await shop.refused("put", name="a", body_name="b", parent={})

    assert (await shop.sent("pay", kind="b", iban="1")).json == {"kind": "b", "iban": "1"}
    assert "'kind' is a required" in await shop.refused("pay", card="1")
    assert (await shop.sent("list", body=[1, 2])).json == [1, 2]
    assert (await shop.sent("any", body={"x": 1})).json == {"x": 1}
    assert (await shop.sent("either", body="x")).json == "x"
    assert (await shop.sent("open", a="x", z=1)).json == {"a": "x", "z": 1}
    assert (await shop.sent("open")).json == {}
    assert (await shop.sent("maybe")).body == b""
    assert "'a' is required with" in await shop.refused("maybe", b="x")
    seen = await shop.sent("patch", kind="a", card="b")
    assert seen.headers["content-type"] == "application/merge-patch+json"


async def test_forms_and_files(shop):
    fields = record(a=TEXT, tags={"type": "array"}, meta={"type": "object"}, deep={})
    form = {"schema": fields, "encoding": {"deep": {"style": "deepObject"}}}
    upload = record(file=BINARY, more={"type": "array", "items": BINARY}, **fields["properties"])
    content = {"application/x-www-form-urlencoded": form}
    paths = {
        "/form": {"post": operation("form", requestBody={"content": content})},
        "/upload": {"post": operation("upload", body=upload, media="multipart/form-data")},
        "/raw": {"put": operation("raw", body=BINARY, media="image/*")},
        "/xml": {"put": operation("xml", body=record(a=TEXT), media="application/xml")},
    }
    shop.open(spec(paths))
    values = {"a": "x&y=z", "tags": [1, 2], "meta": {"k": 1}}
    seen = await shop.sent("form", deep={"a": {"b": 1}}, **values)
    pairs = [("a", "x&y=z"), ("tags", "1"), ("tags", "2"), ("meta", '{"k":1}')]
    assert parse_qsl(seen.body.decode()) == [("deep[a][b]", "1"), *pairs]

    image = {"filename": "a.png", "base64": base64.b64encode(PNG).decode()}
    seen = await shop.sent("upload", file=image, more=[{"content": "é"}], **values)
    assert seen.parts == [
        ("file", "a.png", "image/png", PNG),
        ("more", "more", "application/octet-stream", "é".encode()),
        ("a", None, None, b"x&y=z"),
        ("tags", None, None, b"1"),
        ("tags", None, None, b"2"),
        ("meta", None, "application/json", b'{"k":1}'),
    ]
    assert "not of type 'object'" in await shop.refused("upload", file="/data/a.png")
    assert "either a `content`" in await shop.refused("upload", file={"filename": "a.png"})
    assert "is not base64" in await shop.refused("upload", file={"base64": "a picture!"})
    assert "one line" in await shop.refused("upload", file=image | {"content_type": "a\r\nb: c"})

    seen = await shop.sent("raw", body=image)
    assert (seen.headers["content-type"], seen.body) == ("image/png", PNG)
    seen = await shop.sent("xml", body="<a>é</a>")
    assert (seen.headers["content-type"], seen.body) == ("application/xml", "<a>é</a>".encode())


async def test_swagger_2(shop):
    def listed(name, location, **more):
        return {"name": name, "in": location, "type": "array", "items": NUMBER, **more}

    formats = ("ssv", "tsv", "pipes", "multi")
    lists = [listed("csv", "query"), *(listed(f, "query", collectionFormat=f) for f in formats)]
    file = {"name": "file", "in": "formData", "type": "file", "required": True}
    body = {"name": "pet", "in": "body", "required": True, "schema": {"$ref": "#/definitions/Pet"}}
    paths = {
        "/find": {"get": operation("find", *lists)},
        "/form": {"post": operation("form", listed("ids", "formData"))},
        "/file": {"post": operation("file", file, listed("ids", "formData"))},
        "/pets": {"post": operation("add", {"$ref": "#/parameters/pet"})},
    }
    shared = {"definitions": {"Pet": record("name", name=TEXT)}, "parameters": {"pet": body}}
    shop.open(spec(paths, "2.0", consumes=["text/plain", "application/json"], **shared))

    seen = await shop.sent("find", **{name: [1, 2] for name in ("csv", *formats)})
    assert seen.target == "/find?csv=1,2&ssv=1%202&tsv=1%092&pipes=1%7C2&multi=1&multi=2"
    assert (await shop.sent("form", ids=[1, 2])).body == b"ids=1,2"
    seen = await shop.sent("file", file={"filename": "a.txt", "content": "hi"}, ids=[1, 2])
    assert seen.parts == [("file", "a.txt", "text/plain", b"hi"), ("ids", None, None, b"1,2")]
    assert (await shop.sent("add", name="Rex")).json == {"name": "Rex"}


async def test_a_path_value_cannot_lead_to_another_operation(shop):
    whole = parameter("path", "path", **{"x-multi-segment": True})
    paths = {
        "/users/{name}": {"delete": operation("drop"), "get": operation("user")},
        "/users/all": {"delete": operation("drop_all")},
        "/users/{name}/keys/": {"delete": operation("drop_keys")},
        "/users/{name}/{list}.csv": {"get": operation("export")},
        "/users/{name}/posts.csv": {"get": operation("posts")},
        "/files/{path}": {"get": operation("file", whole)},
        "/v1/{+name}:stop": {"post": operation("stop")},
    }
    shop.open(spec(paths), denyTools=["drop_*"])
    # Many frameworks decode a path before they route it.
    for name, other in {"ada/keys": "drop_keys", "ada%2Fkeys/": "drop_keys", "all": "all"}.items():
        assert other in await shop.refused("drop", name=name)
    assert "'export'" in await shop.refused("user", name="ada/x.csv")
    assert "'posts'" in await shop.refused("export", name="ada", list="posts")
    assert (await shop.sent("posts", name="ada")).target == "/users/ada/posts.csv"
    assert (await shop.sent("user", name="all")).target == "/users/all"
    assert (await shop.sent("drop", name="team/ada")).target == "/users/team%2Fada"

    assert (await shop.sent("file", path="a b/c?.md")).target == "/files/a%20b/c%3F.md"
    assert (await shop.sent("stop", name="jobs/7")).target == "/v1/jobs/7:stop"
    assert "path" in await shop.refused("file", path="a/../../users")


async def test_an_entrys_content_type_mislabels_no_body(shop):
    kinds = ["application/x-www-form-urlencoded", "application/merge-patch+json"]
    paths = {
        f"/{n}": {"post": operation(f"op{n}", body=record(a=TEXT), media=media)}
        for n, media in enumerate([*kinds, "application/json"])
    }
    shop.open(spec(paths), headers={"Content-Type": "application/vnd.api+json"})
    sent = [(await shop.sent(f"op{n}", a="x")).headers["content-type"] for n in range(3)]
    assert sent == [*kinds, "application/vnd.api+json"]


async def test_a_post_that_is_listed_as_a_read_cannot_be_made_to_write(shop):
    paths = {
        "/graphql": {"post": operation("ask", body=record(query=TEXT))},
        "/find": {"post": operation("find", parameter("filter", schema={}))},
    }
    shop.open(spec(paths), readOnlyTools=["*"])
    await shop.sent("ask", query="{a}")
    await shop.sent("find", filter={"a": 1})
    assert "counts as a read" in await shop.refused("ask", query="query A{a} mutation A{b}")
    assert "counts as a read" in await shop.refused("find", filter={"_method": "DELETE"})
