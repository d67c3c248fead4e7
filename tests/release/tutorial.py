"""Follows a tutorial to the letter, with the official MCP client in the agent's place.

Each line of a `console` block's output must be part of what its command prints.
"""

import asyncio
import contextlib
import json
import os
import re
import shlex
import sys
from itertools import pairwise

import anyio
from markdown_it import MarkdownIt

from tests.support.npm import program
from tests.support.server import RUNWRIGHT, eventually, serve

FILESYSTEM = "@modelcontextprotocol/server-filesystem"
PLAIN_COMMAND = r'runwright( [\w-]+| "[\w *-]+")+'
MAY_FAIL = ("cat", "runwright status")


class Terminal:
    """`npx` starts the tests' copy of the server, and `claude` prints its arguments."""

    def __init__(self, folder):
        self._state = folder / "shell-state"
        self._state.touch()
        self._last_id = None
        (programs := folder / "bin").mkdir()
        scripts = {
            "runwright": f'exec {shlex.quote(sys.executable)} -m runwright "$@"',
            "npx": f'[ "$2" = {FILESYSTEM} ] && exec {shlex.join(program(FILESYSTEM))} "$3"',
            "claude": 'printf "%s\\n" "$@"',
        }
        for name, script in scripts.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        path = f"{programs}{os.pathsep}{os.environ['PATH']}"
        self.env = {"HOME": str(folder), "PATH": path, "RUNWRIGHT_TOOL_SEARCH": "keyword"}

    async def run(self, script, *, check=True):
        state = shlex.quote(str(self._state))
        whole = f'. {state}; cd "$PWD"; set -e\n{script}\nexport -p > {state}'
        command, env, folder = ["bash", "-c", whole], os.environ | self.env, None
        if re.fullmatch(PLAIN_COMMAND, script):
            # A shell would start runwright cold. The tests' own children are forks.
            listed = (await self.run("env -0")).rstrip("\0").split("\0")
            env = dict(each.split("=", 1) for each in listed)
            command, folder = [*RUNWRIGHT, *shlex.split(script)[1:]], env["PWD"]
        ran = await anyio.run_process(command, env=env, cwd=folder, check=False)
        assert not (check and ran.returncode), (script, ran.stderr.decode())
        return ran.stdout.decode()

    async def expect(self, command, lines):
        """A command with output only looks, so it is repeated until there is that to see."""
        command = re.sub(r"\bID\b", str(self._last_id), command)

        async def shows_them():
            printed = await self.run(command, check=not command.startswith(MAY_FAIL))
            self._last_id = next(iter(re.findall(r"^[0-9a-f]{12}\b", printed, re.M)), None)
            print(f"$ {command}\n{printed}")
            return all(line in printed for line in lines)

        await eventually(shows_them)


async def follow_tutorial(text, tmp_path):
    terminal, tokens = Terminal(tmp_path), MarkdownIt().parse(text)
    calls = []
    async with contextlib.AsyncExitStack() as stack:
        for before, block in pairwise(tokens):
            if block.type != "fence":
                continue
            if block.info == "console":
                for entry in block.content.removeprefix("$ ").split("\n$ "):
                    command, *lines = entry.splitlines()
                    await terminal.expect(command, lines)
            elif block.content.startswith("claude mcp add"):
                added = (await terminal.run(block.content)).splitlines()
                home = added[added.index("--env") + 1].removeprefix("RUNWRIGHT_HOME=")
                runwright, _, *flags = added[added.index("--") + 1 :]
                connecting = serve(home, *flags, program=[runwright], env=terminal.env)
                agent = await stack.enter_async_context(connecting)
            elif block.info == "sh":
                await terminal.run(block.content)
            else:
                tools, given = re.match(r"<!-- agent: (\S+) (.*?) ?-->", before.content).groups()
                is_json = block.info == "json"
                arguments = json.loads(block.content) if is_json else {"code": block.content}
                arguments |= json.loads(given or "{}")
                for tool in tools.split(","):
                    await asyncio.gather(*calls)
                    past = {"against": 5} if tool == "tool_test" else {}
                    calls.append(asyncio.create_task(agent.call(tool, **arguments, **past)))
        results = await asyncio.gather(*calls)
    assert len(results) >= 3 and all(each["success"] for each in results if "writes" in each)

    # In the end, each file is exactly as it was last shown, apart from the ledger's last line.
    for name, shown in dict(re.findall(r"^\$ cat (\S+)\n([^$`]*)", text, re.M)).items():
        content = (tmp_path / "runwright-tutorial" / name).read_text()
        assert content.removesuffix("END\n").strip() == shown.strip()
