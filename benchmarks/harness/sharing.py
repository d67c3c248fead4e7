"""A server over HTTP with several users."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from benchmarks.harness.stdio import RUNWRIGHT
from benchmarks.harness.streamable import HttpClient, http_server
from runwright.settings import load_settings
from runwright.store.database import Database
from runwright.store.tokens import Tokens


@contextmanager
def shared_server(users: int, *flags: str) -> Iterator[tuple[int, int, list[str]]]:
    """Its port, its process id, and a token for each user."""
    with tempfile.TemporaryDirectory() as home:
        with closing(Database(load_settings(home=home))) as db:
            tokens = [asyncio.run(Tokens(db).create(f"user-{n}")).token for n in range(users)]
        flags += ("--home", home, "--rate-limit", "1000000", "--port")
        with http_server([*RUNWRIGHT, "serve", "--http", *flags]) as (port, pid):
            yield port, pid, tokens


def live_cell(client: HttpClient, source: str, set_up: str = "pass") -> dict[str, str]:
    """The ids of a cell in a new notebook whose kernel is live."""
    notebook = client.call("notebook_create", title="Benchmark", language="python")["session"]
    add = partial(client.call, "cell_create", sessionId=notebook["sessionId"], type="code")
    assert add(content=set_up, run=True, timeout=300)["success"]
    return {"sessionId": notebook["sessionId"], "cellId": add(content=source)["cell"]["id"]}
