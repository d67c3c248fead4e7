"""Real `runwright` processes for tests. Keywords are settings, by field name."""

import inspect
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import (
    asynccontextmanager,
    closing,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
)
from pathlib import Path
from typing import Any
from unittest import mock

import anyio
import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client import advertise
from mcp.client.streamable_http import streamable_http_client
from mcp_types import Request
from pydantic import RootModel

from runwright.cli.main import main
from runwright.settings import load_settings, variable_names
from runwright.store.database import Database
from runwright.store.tokens import Tokens

RUNWRIGHT = [sys.executable, "-m", "runwright"]
GENERATIONS = ["legacy", "2026-07-28"]
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
PATIENCE_SECONDS = int(os.environ.get("TEST_PATIENCE", 90))


def environment(home, env=None, **settings):
    variables = {**os.environ, "RUNWRIGHT_HOME": str(home), **(env or {})}
    for field, value in settings.items():
        if value is not None:
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            variables[variable_names(field)[0]] = text
    return variables


def run_cli(home, *arguments, input="", cwd=None, env=None, timeout=120, **settings):
    """Gives the `CompletedProcess`, with text streams."""
    return subprocess.run(
        [*RUNWRIGHT, *map(str, arguments)],
        input=input,
        cwd=cwd,
        env=environment(home, env, **settings),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_cli_here(home, *arguments, **settings):
    """Like `run_cli` without the cost of a start, for tests that aren't async."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, environment(home, **settings)),
        mock.patch.object(sys, "argv", ["runwright", *map(str, arguments)]),
        mock.patch("runwright.cli.running.configure_logs"),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(arguments, ended.value.code, out.getvalue(), err.getvalue())


class Session:
    """The official client, as `.client`, and short ways to call tools through it."""

    def __init__(self, client):
        self.client = client

    async def call(self, tool, /, **arguments):
        """The JSON of a call that must not be refused."""
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def refused(self, tool, /, **arguments):
        """The message of a call that must be refused."""
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content[0].text
        return json.loads(result.content[0].text)["error"]

    async def read(self, uri):
        return (await self.client.read_resource(uri)).contents[0].text

    async def request(self, method, /, **params):
        """Any request's result, as JSON. The client has no methods of its own for tasks."""
        named = NamedRequest if "taskId" in params else Request[dict[str, Any], str]
        request = named(method=method, params=params)
        return (await self.client.session.send_request(request, Json)).root


class NamedRequest(Request[dict[str, Any], str]):
    name_param = "taskId"


Json = RootModel[dict[str, Any]]


async def _let_legacy_tasks_through(message, call_next):
    """The client holds every answer to a legacy tool call to the shape of a tool's result."""
    result = await call_next(message)
    return {**result, "content": []} if "task" in message.params else result


@asynccontextmanager
async def _session(server, generation, tasks, dialog=None):
    extensions = [advertise(TASKS_EXTENSION)] if tasks else None
    middleware = [_let_legacy_tasks_through] if tasks else None
    async with Client(
        server,
        mode=generation,
        extensions=extensions,
        middleware=middleware,
        elicitation_callback=dialog,
    ) as client:
        yield Session(client)


def serve(
    home,
    *flags,
    generation="legacy",
    tasks=False,
    dialog=None,
    cwd=None,
    env=None,
    program=RUNWRIGHT,
    **settings,
):
    """`async with` gives a `Session` with a new `runwright serve` on stdio."""
    parameters = StdioServerParameters(
        command=program[0],
        args=[*program[1:], "serve", *map(str, flags)],
        env=environment(home, env, **settings),
        cwd=cwd,
    )
    return _session(parameters, generation, tasks, dialog)


class HttpServer:
    def __init__(self, process, log, settings):
        self.process = process
        self._log = log
        self._settings = settings
        self.url = self.wait_for_log("Serving MCP")["url"]

    def logs(self):
        """Its lines of JSON so far. Anything else on stderr fails the test."""
        text = self._log.read_text()
        assert all(line.startswith("{") for line in text.splitlines()), text
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def wait_for_log(self, text):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            is_running = self.process.poll() is None
            if found := [line for line in self.logs() if text in line["message"]]:
                return found[0]
            assert is_running and time.monotonic() < deadline, self.logs()
            time.sleep(0.05)

    async def token(self, user, **rights):
        with closing(Database(self._settings)) as db:
            return (await Tokens(db).create(user, **rights)).token

    @asynccontextmanager
    async def connect(self, user="ada", generation="legacy", tasks=False, dialog=None, **rights):
        """A `Session` for a user, with a new token."""
        headers = {"Authorization": f"Bearer {await self.token(user, **rights)}"}
        async with httpx2.AsyncClient(headers=headers, timeout=PATIENCE_SECONDS) as http:
            transport = streamable_http_client(f"{self.url}/mcp", http_client=http)
            async with _session(transport, generation, tasks, dialog) as session:
                yield session


@contextmanager
def serve_http(home, *flags, env=None, program=RUNWRIGHT, **settings):
    """An `HttpServer`: a new `runwright serve --http` on a free port."""
    with tempfile.NamedTemporaryFile("a") as log:
        process = subprocess.Popen(
            [*program, "serve", "--http", *map(str, flags)],
            env=environment(home, env, **{"port": 0, "drain_timeout": 1, **settings}),
            stdin=subprocess.DEVNULL,
            stderr=log,
        )
        try:
            store = load_settings(home=home, database_url=settings.get("database_url"))
            yield HttpServer(process, Path(log.name), store)
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                process.kill()


async def eventually(probe):
    """The first truthy result of a function, async or not."""
    with anyio.fail_after(PATIENCE_SECONDS):
        while True:
            started, found = time.monotonic(), probe()
            if result := await found if inspect.isawaitable(found) else found:
                return result
            # A costly probe rests as long as it took, which leaves the CPU to what it waits for.
            await anyio.sleep(min(max(time.monotonic() - started, 0.05), 1))
