"""What holds for the real toolsets taken together."""

import json
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from tests.support.server import serve

pytestmark = pytest.mark.anyio

TASK_TOOLS = {
    "agent_run",
    "cell_execute",
    "code_run",
    "deps_install",
    "notebook_execute",
    "smartspawn_run_create",
    "tool_save",
}
HEAVY = {"composio", "dbos", "jsonschema", "markdown_it", "nbformat", "numpy", "openai", "rich"}


async def test_all_tools_are_described_within_the_budget(home):
    async with serve(home) as session:
        tools = (await session.client.list_tools()).tools
    assert len({tool.name for tool in tools}) == len(tools) == 38
    shown = [
        {"name": tool.name, "description": tool.description, "inputSchema": tool.input_schema}
        for tool in tools
    ]
    assert len(json.dumps(shown, separators=(",", ":"))) < 17_000
    assert {tool.name for tool in tools if tool.execution} == TASK_TOOLS
    for tool in tools:
        assert tool.description and tool.annotations.read_only_hint is not None
        Draft202012Validator.check_schema(tool.input_schema)
        Draft202012Validator.check_schema(tool.output_schema)


async def test_only_the_named_toolsets_are_served(home):
    async with serve(home, "--toolsets", "Code, agent,") as session:
        names = {tool.name for tool in (await session.client.list_tools()).tools}
        assert "Unknown tool" in await session.refused("notebook_list")
    assert names == {"tools_search", "code_run", "code_result", "agent_run"}


def test_no_heavy_library_is_imported_on_the_way_to_the_first_answer():
    script = """
import sys, mcp.server
before = set(sys.modules)
import runwright.cli.commands.serve, runwright.cli.main, runwright.server.stdio
from runwright.server.toolsets import load_toolsets
load_toolsets([])
print(*set(sys.modules) - before)
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not HEAVY & set(imported)
