"""Real `runwright` processes for tests. Keywords are settings, by field name."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

from mcp import Client, StdioServerParameters

from runwright.settings import variable_names

RUNWRIGHT = [sys.executable, "-m", "runwright"]
GENERATIONS = ["legacy", "2026-07-28"]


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


@asynccontextmanager
async def serve(home, *flags, generation="legacy", cwd=None, env=None, **settings):
    """A `Session` with a new `runwright serve` on stdio."""
    parameters = StdioServerParameters(
        command=RUNWRIGHT[0],
        args=[*RUNWRIGHT[1:], "serve", *map(str, flags)],
        env=environment(home, env, **settings),
        cwd=cwd,
    )
    async with Client(parameters, mode=generation) as client:
        yield Session(client)
