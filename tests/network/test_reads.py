"""Which requests only read: they pass `--read-only`, and wait for nobody."""

import json
import subprocess
from urllib.parse import quote

import pytest
from graphql import build_schema, graphql_sync
from hypothesis import given
from hypothesis import strategies as st

from runwright.transport.messages import Origin, Request
from tests.network.support import cell, needs_bubblewrap, plan

pytestmark = pytest.mark.anyio

QUERY, MUTATION = "{ rates }", "mutation { pay }"
PERSISTED = {"persistedQuery": {"version": 1, "sha256Hash": "ab"}}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
GIT = {"Content-Type": "application/x-git-upload-pack-request"}


def request(target="/graphql", body=b"", method="POST", host="api.test", **headers):
    if not isinstance(body, bytes):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
    headers = {"Content-Type": "application/json"} | headers
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    return Request(method, Origin("https", host, 443), target.encode(), pairs, body)


def get(target, **options):
    return request(target, method="GET", **options)


READS = [
    request(body={"query": QUERY}),
    request(body={"query": "query Q($a: Int) { mutation(a: $a) }", "variables": {"a": 1}}),
    request(body={"query": "# mutation\n{ ...F } fragment F on Query { a }", "extensions": {}}),
    request(body={"query": "subscription { a }", "operationName": None}),
    request(body=[{"query": QUERY}] * 2, **{"Content-Type": "application/json; charset=UTF-8"}),
    request(body=QUERY, **{"Content-Type": "application/graphql"}),
    request(body={"query": QUERY}, **FORM),
    request("/admin/api/2026-01/graphql.json?key=1", {"query": QUERY}),
    request("/", {"query": QUERY}, host="graphql.api.test"),
    request("/My%20Team/rates.git/git-upload-pack", b"0000", **GIT),
    get(f"/graphql?query={quote(QUERY)}"),
    get("/search?query=mutation+rates&id=1"),
    get("/repos/graphql?page=2"),
    get("/search?query=schemas", host="graphql.org"),
    get("/_search", body={"query": {"match_all": {}}}),
]
WRITES = [
    request(body={"query": MUTATION}),
    request(body={"query": f"query A {QUERY} mutation B {{ pay }}", "operationName": "A"}),
    request(body=[{"query": QUERY}, {"query": MUTATION}]),
    *(request(body=each) for each in ([], {}, b"", b"\xff", "[" * 100_000, {"query": 1})),
    *(request(body={"query": each}) for each in ("", "{", "type A { a: Int }", "{a" * 5000)),
    request(body={"query": "{ a }" * 20_000}),
    request(body={"query": f"{QUERY} # \u2028{MUTATION}"}),
    request(body=f'{{"query": "{MUTATION}", "\\u0071uery": "{QUERY}"}}'),
    request(body={"query": QUERY, "Query": MUTATION}),
    request(body={"query": QUERY, "id": "7"}),
    request(body={"query": QUERY, "extensions": PERSISTED}),
    request(body={"query": QUERY, "variables": {"a": f"&query={MUTATION}&"}}, **FORM),
    request(body={"query": QUERY}, **{"Content-Type": "application/json; charset=utf-7"}),
    request(body={"query": QUERY}, **{"Content-Encoding": "gzip"}),
    request(body={"query": QUERY}, **{"X-HTTP-Method-Override": "DELETE"}),
    request(body={"query": QUERY}, method="PUT"),
    request(f"/graphql?query={quote(MUTATION)}", {"query": QUERY}),
    request("/graphql?_method=DELETE", {"query": QUERY}),
    request("/searches", {"query": QUERY, "notify": True}),
    *(request(path, {"query": QUERY}) for path in ("/pay", "/pay;/graphql", "/pay?/graphql")),
    get(f"/graphql?query={quote(MUTATION)}"),
    get(f"/api?query={quote(QUERY)}&%71uery={quote(MUTATION)}"),
    get(f"/graphql?extensions={quote(json.dumps(PERSISTED))}"),
    get("/graphql", body={"query": MUTATION}),
    get("/orders/7?_method=DELETE"),
    request("/rates.git/git-receive-pack", b"0000", **GIT),
    request("/rates.git/git-receive-pack?/git-upload-pack", b"0000", **GIT),
    request("/rates.git/git-upload-pack", {"text": "hi"}),
]


def test_only_what_no_host_takes_for_a_write_reads():
    assert [each for each in READS if not each.is_read] == []
    assert [each for each in WRITES if each.is_read] == []


WORDS = ["mutation", "query", "A", "B", "{ pay }", "{ rates }", "{ ...F }", "#", "\n", "\r", ","]
WORDS += ['"', "\ufeff", "mutation B { pay }", "fragment F on Mutation { pay }"]
SCHEMA = build_schema("type Query { rates: Int } type Mutation { pay: Int }")


@given(st.lists(st.sampled_from(WORDS), max_size=6).map(" ".join))
def test_a_read_never_makes_a_graphql_server_write(document):
    calls = []
    root = {name: lambda _, name=name: calls.append(name) for name in ("rates", "pay")}
    for name in (None, "A", "B"):
        graphql_sync(SCHEMA, document, root, operation_name=name)
    ways = [request(body={"query": document}), get(f"/graphql?query={quote(document)}")]
    if calls:
        assert [each.is_read for each in ways] == ["pay" not in calls] * 2


async def test_a_query_passes_read_only_and_a_mutation_does_not(start, plain):
    code = f"""
        url = f"{{PLAIN}}/echo/graphql"
        return [await failure(url, json={{"query": each}}) for each in {[QUERY, MUTATION]}]
    """
    status, refusal = await plan(start(read_only=True), code, plain=plain)
    assert status == 200 and "--read-only" in refusal and len(plain.seen) == 1


@needs_bubblewrap
async def test_git_clones_under_read_only_and_cannot_push(start, plain, tmp_path):
    commit = "git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m"
    subprocess.run(f"git init -q rates && cd rates && {commit} first", shell=True, cwd=tmp_path)
    plain.repositories = tmp_path
    code = f"""
        !git clone -q {plain.url}/git/rates && git -C rates log --format=%s | cat
        !cd rates && {commit} second && git push -q origin HEAD:other
    """
    ran = await cell(start(read_only=True), code)
    assert ran.stdout.startswith("first") and "--read-only" in ran.stderr
    assert not any(each.target.endswith("/git-receive-pack") for each in plain.seen)
