"""Short ways to run code that calls the mocks."""

import shutil
import textwrap

import pytest

from tests.support.cells import run_python, run_script

CORE = "4f9Xq27LmZp0Tw81"
KEY = f"sk+live/{CORE}&="
"""It has characters that URLs, JSON and HTML escape. No spelling changes `CORE`, but base64."""
PRELUDE = """\
import asyncio, json, os
from sandbox_py import FetchError, fetch
KEY = os.environ.get("API_KEY")
AUTH = {"Authorization": f"Bearer {KEY}"}
async def failure(url, **options):
    try:
        return (await fetch(url, **options)).status
    except FetchError as error:
        return f"{error.outcome}: {error}"
"""

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")


def source(code, **mocks):
    """Each mock's URL is a variable, by its name in capitals."""
    urls = "".join(f"{name.upper()} = {mock.url!r}\n" for name, mock in mocks.items())
    return PRELUDE + urls + textwrap.dedent(code)


async def plan(app, code, user="ada", broker=None, **mocks):
    """What the code returns."""
    ran = await app.sandbox.run_plan(source(code, **mocks), broker=broker or app.broker(user))
    assert ran.success, ran.error
    return ran.result


async def cell(app, code, timeout=None, **mocks):
    broker = app.broker("ada")
    return await run_python(app.sandbox, "n", source(code, **mocks), broker=broker, timeout=timeout)


async def script(app, code, filename="cell.mjs"):
    async def sources(name):
        return textwrap.dedent(code) if name == filename else None

    return await run_script(app.sandbox, "n", filename, sources, broker=app.broker("ada"))


async def record(app, user="ada"):
    """Oldest first."""
    calls = await app.tools.for_user(user).calls()
    return [(call.server, call.tool, call.status, call.outcome) for call in reversed(calls)]
