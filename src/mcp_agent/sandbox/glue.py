"""Wires a persisted `sandbox_py` to the tools. Such code runs in no sandbox of runwright's."""

import asyncio
import importlib

from mcp_agent.mcp_agent import MCPAgent


def register_default_tool_caller() -> None:
    """`sandbox_py` must be on the path. Calls are made as the user that TB_USER_ID names now."""
    agent = MCPAgent()
    importlib.import_module("sandbox_py").register_tool_caller(
        lambda *call: asyncio.to_thread(agent.call_tool, *call)
    )
