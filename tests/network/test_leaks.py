"""A real server, a host that echoes the key, and a search of every place that it could reach."""

import base64
import contextlib
import json

import psutil
import pytest

from tests.network.support import CORE, KEY, source
from tests.support.server import serve_http

pytestmark = pytest.mark.anyio

ECHOES = """
    import httpx
    kept, logins = [], []
    async def get(how, **options):
        url = f"{API}/echo?how={how}&key={KEY}"
        kept.append(await fetch(url, **options))
        kept.append(httpx.request(options.pop("method", "GET"), url, **options))
    for how in ("plain", "gzip", "deflate", "pieces", "gzip-pieces", "long"):
        await get(how, headers=AUTH)
        await get(how, auth=("ada", KEY), method="POST")
    for reply in kept:
        start = reply.content.index(b'{"target"')
        told, _ = json.JSONDecoder().raw_decode(reply.content[start:].decode("latin-1"))
        logins.append(told["login"].replace("*", "") in (KEY, ""))
        print(told, dict(reply.headers))
    paths = ["echo?how=brotli", "echo?how=damaged", "garbage"]
    failures = [await failure(f"{API}/{path}", headers=AUTH) for path in paths]
    print(failures, os.environ)
    print(json.dumps([logins, [each.split(":")[0] for each in failures], "marker-" + "x" * 3]))
"""
NEEDLES = [CORE.encode(), base64.b64encode(f"ada:{KEY}".encode())[8:-4]]


def memory_of(process):
    with (
        open(f"/proc/{process.pid}/maps") as maps,
        open(f"/proc/{process.pid}/mem", "rb", 0) as mem,
    ):
        for span, rights, *_ in map(str.split, maps):
            start, end = (int(each, 16) for each in span.split("-"))
            if rights.startswith("rw"):
                mem.seek(start)
                with contextlib.suppress(OSError):  # It has been unmapped meanwhile.
                    yield mem.read(end - start)


async def test_the_key_is_in_no_result_log_row_or_guest(home, jail, api):
    with serve_http(home, secret=f"API_KEY@{api.host}", sandbox=jail, log_level="debug") as server:
        async with server.connect() as session:
            notebook = await session.call("notebook_create", title="Keys", language="python")
            ran = await session.call(
                "cell_create",
                sessionId=notebook["session"]["sessionId"],
                type="code",
                content=source(ECHOES, api=api),
                run=True,
            )
        assert ran["success"], ran["stderr"]
        logins, failures, marker = json.loads(ran["stdout"].splitlines()[-1])
        assert logins == [True] * 24
        assert failures == ["failed"] * 3

        has_marker = False
        for guest in psutil.Process(server.process.pid).children(recursive=True):
            # The process that saves the variables comes and goes, and so do its files.
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
                if "runwright/sandbox/guest" in " ".join(guest.cmdline()) and is_readable(guest):
                    for region in memory_of(guest):
                        has_marker |= marker.encode() in region
                        assert not any(needle in region for needle in NEEDLES)
        assert has_marker
        files = [path.read_bytes() for path in home.glob("runwright.db*")]
        logs = server.logs()
    files += [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    places = [json.dumps([ran, logs]).encode(), *files]
    assert any(api.host.encode() in each for each in files)
    assert not any(needle in place for needle in NEEDLES for place in places)


def is_readable(process):
    """A supervisor closes its memory to all but root."""
    try:
        open(f"/proc/{process.pid}/mem", "rb").close()
    except OSError:
        return False
    return True
