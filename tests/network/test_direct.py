"""Through the proxy or `fetch`, a client and a host see what they see of each other directly."""

import asyncio
import gzip
import json
import random
import subprocess
import sys
import textwrap
import zlib
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.network.support import CORE, KEY, needs_bubblewrap, plan, script
from tests.support.api import BLOCK, Api, Handler

pytestmark = [pytest.mark.anyio, needs_bubblewrap]


def packed(body):
    return gzip.compress(body, 6, mtime=1)


ENCODINGS = [
    (None, bytes),
    *((label, bytes) for label in ("identity", "UTF-8", "aws-chunked", "none", "")),
    *((label, packed) for label in ("gzip", "GZIP", "x-gzip")),
    ("gzip", lambda body: packed(body) + bytes(700)),
    ("gzip", lambda body: packed(body) + b"\n"),
    ("gzip", lambda body: packed(body[:3]) + packed(body[3:])),
    ("gzip, gzip", lambda body: packed(packed(body))),
    ("deflate, gzip", lambda body: packed(zlib.compress(body))),
    ("deflate", zlib.compress),
    ("deflate", lambda body: zlib.compress(body, wbits=-15)),
]
BODIES = [b"", b"a", "café\r\n".encode() * 50, BLOCK[:70_000], BLOCK + BLOCK[:300_000]]
TEXT = st.text("aZ09-_.~!$'()*+,:=@/é漢😀", max_size=8) | st.sampled_from(["%2F", "%e9", "%25"])
VALUE = st.text('aZ09 ,;="\t', max_size=12).map(str.strip)
CASES = st.fixed_dictionaries(
    {
        "method": st.sampled_from(["GET", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"]),
        "path": st.builds("/a{}{}?q={}".format, TEXT, st.sampled_from(["", ".gz"]), TEXT),
        "header": VALUE.filter(bool),
        "range": st.sampled_from([None, None, None, (0, 10**7), (0, 19), (5, 10**7)]),
        "upload": st.sampled_from([0, 5, 1_200_000]),
        "status": st.sampled_from([200, 200, 200, 201, 204, 304, 404, 418, 500, 599]),
        "reply_header": VALUE | st.just("é"),
        "encoding": st.integers(0, len(ENCODINGS) - 1),
        "body": st.integers(0, len(BODIES) - 1),
        "framing": st.sampled_from(["length", "chunks", "close"]),
    }
)
CLIENTS = """
    import hashlib, requests, subprocess
    def told(status, header, body):
        return [status, header, len(body), hashlib.sha256(body).hexdigest()]
    def parts(who, number, case):
        headers = {"X-Given": case["header"], "X-Case": f"{who} {number}"}
        if case["range"]:
            headers["Range"] = "bytes=%d-%d" % tuple(case["range"])
        size = 0 if case["method"] in ("GET", "HEAD") else case["upload"]
        return case["method"], URL + case["path"], headers, b"u" * size
    def by_requests(method, url, headers, body):
        try:
            reply = requests.request(method, url, headers=headers, data=body)
        except requests.exceptions.ContentDecodingError:
            return "undecodable"
        return told(reply.status_code, reply.headers["X-Reply"], reply.content)
    def by_curl(method, url, headers, body):
        options = ["-I", "-o", "/dev/null"] if method == "HEAD" else ["-X", method]
        options += ["--data-binary", "@-"] if body else []
        options += [f"-H{name}: {value}" for name, value in headers.items()]
        options += ["-sSgw", "%{stderr}%{http_code}%header{x-reply}", url.encode()]
        ran = subprocess.run(["curl", *options], input=body, capture_output=True)
        return told(ran.returncode, ran.stderr.decode("latin-1"), ran.stdout)
    got = {
        who: [client(*parts(who, *each)) for each in enumerate(CASES)]
        for who, client in (("requests", by_requests), ("curl", by_curl))
    }
"""
FETCH = """
    got["fetch"] = []
    for each in enumerate(CASES):
        method, url, headers, body = parts("fetch", *each)
        reply = await fetch(url, method=method, headers=headers, content=body)
        got["fetch"].append(told(reply.status, reply.headers["X-Reply"], reply.content))
    return got
"""


class Scripted(Handler):
    """Replies as the case says, with ranges as an object store has them."""

    def serve_case(self):
        who, number = self.headers["X-Case"].split()
        case, given = self.server.cases[int(number)], self._read_body()
        target = unquote_to_bytes(self.path.encode("latin-1"))
        seen = (self.command, target, self.headers["X-Given"], self.headers["Range"], given)
        self.server.requests.setdefault(who, []).append(seen)
        status, headers = case["status"], {"X-Reply": case["reply_header"]}
        label, body = self.server.bodies[int(number)]
        headers |= {} if label is None else {"Content-Encoding": label}
        if case["range"] and status == 200 and case["range"][0] < len(body):
            first, last = case["range"][0], min(case["range"][1], len(body) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            status, body = 206, body[first : last + 1]
        if status in (204, 304) or case["framing"] == "length":
            self.reply(status, b"" if status in (204, 304) else body, headers, "Fine")
        elif case["framing"] == "chunks":
            self.reply(status, filter(None, [body[:1], body[1:-1], body[1:][-1:]]), headers, "Fine")
        else:
            self.close_connection = True
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            self.wfile.write(f"HTTP/1.0 {status}\r\n{head}\r\n".encode("latin-1"))
            self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = serve_case


def generated(count):
    cases = []
    settings(max_examples=count)(given(CASES)(lambda case: cases.append(case)))()
    # A few draws may miss an encoding, so each also comes with a plain GET.
    usual = cases[-1] | {"method": "GET", "status": 200, "range": None, "body": 2}
    cases += [usual | {"encoding": each} for each in range(len(ENCODINGS))]
    spans = [(0, 10**7), (0, 19), (5, 10**7)]
    return cases + [usual | {"encoding": 6, "range": span, "body": 4} for span in spans]


@pytest.fixture(scope="module")
def scripted():
    """A host, with what came of asking it directly."""
    with Api(handler=Scripted) as host:
        host.cases, host.requests = generated(40), {}
        encodings = [(ENCODINGS[each["encoding"]], BODIES[each["body"]]) for each in host.cases]
        host.bodies = [(label, encode(body)) for (label, encode), body in encodings]
        host.code = f"    URL, CASES = {host.url!r}, {host.cases!a}{CLIENTS}"
        code = textwrap.dedent(host.code) + "import json; print(json.dumps(got))"
        ran = subprocess.run([sys.executable], input=code.encode(), stdout=subprocess.PIPE)
        host.direct_replies, host.direct_requests = json.loads(ran.stdout), host.requests
        yield host


@pytest.mark.parametrize("grant", ["allow_host", "secret"])
async def test_generated_requests_and_replies_arrive_as_they_do_directly(make_app, scripted, grant):
    scripted.requests = {}
    hosts = [f"API_KEY@{scripted.host}" if grant == "secret" else scripted.host]
    got = await plan(make_app(confirm="off", **{grant: hosts}), scripted.code + FETCH)
    for who, peer in (("requests", "requests"), ("curl", "curl"), ("fetch", "requests")):
        assert scripted.requests[who] == scripted.direct_requests[peer]
        for number, case in enumerate(scripted.cases):
            expected = scripted.direct_replies[peer][number]
            # `fetch` leaves a part of a compressed body as it is, as curl does.
            stored = scripted.direct_replies["curl"][number]
            is_part = stored[1].startswith("206") and stored[2] < len(scripted.bodies[number][1])
            if who == "fetch" and is_part:
                expected = [206, case["reply_header"], *stored[2:]]
            assert got[who][number] == expected, (who, case)


async def test_the_hosts_fetch_sends_the_header_bytes_that_nodes_own_does(app, plain):
    code = f"""
        import {{ fetch as hostFetch }} from "runwright";
        for (const send of [hostFetch, fetch]) {{
          await send("{plain.url}/rates", {{ headers: {{ "X-Name": "café" }} }});
        }}
    """
    await script(app, code)
    assert [each.headers["X-Name"] for each in plain.seen] == ["café"] * 2


class Unusual(Handler):
    def do_PUT(self):
        """Answers before it has read the body."""
        if self.path == "/accept":
            self.reply(202, b"taken")
            self.server.seen.append(len(self._read_body()))
            self.server.go_on.set()
            return
        self.reply(401, b"no key")
        self.close_connection = True
        if self.path == "/stall":
            self.server.go_on.wait(60)

    def on_named(self):
        self.reply(200, b"", {"Connection": "X-Hop", "X-Hop": "1", "X-End": "1"})

    def on_moved(self):
        self.reply(302, b"", {"Location": "/rates?q=caf\xe9"})

    def on_stored(self, before, end=""):
        """A compressed file that holds the key."""
        body = packed(random.Random(0).randbytes(int(before)) + KEY.encode() + b"end")
        body = {"": body, "short": body[:-8], "wrong": body[:-8] + bytes(8)}[end]
        if self.headers["Range"]:
            span = {"Content-Range": f"bytes 0-{len(body) - 2}/{len(body)}"}
            self.reply(206, body[:-1], {"Content-Encoding": "gzip"} | span)
        else:
            self.reply(200, iter([body]), {"Content-Encoding": "gzip"})


@pytest.mark.parametrize("is_secure", [False, True])
async def test_an_answer_that_comes_during_an_upload_is_passed_on(make_app, authority, is_secure):
    code = """
        import requests
        body = bytes(12_000_000)
        paths = ["hang_up"] * 5 + ["stall"]
        statuses = [requests.put(f"{HOST}/{path}", body).status_code for path in paths]
        for path in ("hang_up", "stall"):
            statuses.append(await failure(f"{HOST}/{path}", method="PUT", content=body))
        return statuses, requests.put(f"{HOST}/accept", body).text
    """
    with Api(authority=authority if is_secure else None, handler=Unusual) as host:
        app = make_app(allow_host=[host.host], confirm="off")
        assert await plan(app, code, host=host) == [[401] * 8, "taken"]
        assert await asyncio.to_thread(host.go_on.wait, 60) and host.seen == [12_000_000]


async def test_headers_that_connection_names_stop_at_the_proxy(make_app):
    code = """
        import requests
        headers = {"Connection": "keep-alive, x-hop", "X-Hop": "1", "X-End": "1"}
        url = f"{HOST}/named"
        replies = [requests.get(url, headers=headers), await fetch(url, headers=headers)]
        await fetch(f"{HOST}/moved")
        return [["x-hop" in each.headers, "x-end" in each.headers] for each in replies]
    """
    with Api(handler=Unusual) as host:
        assert await plan(make_app(allow_host=[host.host]), code, host=host) == [[False, True]] * 2
    assert [(each.headers["X-Hop"], each.headers["X-End"]) for each in host.seen[:2]] == [
        (None, "1")
    ] * 2
    assert host.seen[-1].target == "/rates?q=caf%E9"


async def test_a_compressed_file_never_brings_a_secret_back(make_app):
    code = """
        import subprocess, zlib
        def end_of(query, *options):
            command = ["curl", "-sf", *options, f"{HOST}/stored?{query}"]
            ran = subprocess.run(command, capture_output=True)
            text = zlib.decompressobj(-15).decompress(ran.stdout[10:])
            return ran.returncode == 0, text[-200:].decode("latin-1")
        queries = ["before=9", "before=3000000", "before=9&end=short", "before=9&end=wrong"]
        return KEY, [*map(end_of, queries), end_of("before=9", "-r0-999")]
    """
    with Api(handler=Unusual) as host:
        placeholder, ends = await plan(make_app(secret=[f"API_KEY@{host.host}"]), code, host=host)
    assert ends[0][1].endswith(f"{placeholder}end")
    assert [is_whole for is_whole, _ in ends] == [True, False, False, False, False]
    assert not any(CORE in text for _, text in ends)
