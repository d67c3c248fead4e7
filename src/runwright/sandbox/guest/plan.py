"""Runs one plan or program, in a process that is then thrown away."""

import ast
import asyncio
import inspect
import json
import linecache
import os
import signal
import sys
import textwrap
import time
import traceback
from types import ModuleType
from typing import Any

from . import tracebacks
from .bridge import Bridge
from .link import Link

FILENAME = "plan.py"


def main(setup: dict[str, Any]) -> None:
    link = Link(setup["message_limit"])
    Bridge(link, with_tool_caller=os.environ.get("TB_DISABLE_SANDBOX_CALLER") != "1")
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(asyncio=asyncio, json=json)
    if "numpy.random" in sys.modules:  # Every fork inherits the same state.
        sys.modules["numpy.random"].seed()
    # After a fork, the first write to each page copies it. Pay for that while nobody waits.
    _run("return 0", {}, as_function=True)
    link.rehearse()
    link.send("ready")

    order = link.next_order()
    started = time.monotonic()
    vars(module).update(order["variables"])
    try:
        result = _run(order["source"], vars(module), as_function=order["as_function"])
        link.exit_if_forked(0)
        link.await_verdict(started)
        link.send("done", token=order["token"], exit_code=0, result=result)
    except BaseException as error:
        link.exit_if_forked(1)
        if isinstance(error, ModuleNotFoundError):
            error.add_note("Plans have the packages that the operator names in --plan-packages.")
        if isinstance(error, MemoryError):  # The report needs some.
            traceback.clear_frames(error.__traceback__)
            vars(module).clear()
        link.send("done", token=order["token"], exit_code=1, report=tracebacks.describe(error))
    while True:
        signal.pause()


def _run(source: str, namespace: dict[str, Any], *, as_function: bool) -> Any:
    if source.lstrip("\r\n")[:1] in (" ", "\t"):
        source = textwrap.dedent(source.replace("\r\n", "\n"))
    linecache.cache[FILENAME] = (len(source), None, source.splitlines(True), FILENAME)
    if as_function:
        outcome = _define_function(source, namespace)()
    else:
        outcome = eval(compile(source, FILENAME, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
    if inspect.isgenerator(outcome) or inspect.isasyncgen(outcome):
        raise TypeError("A plan gives its result with return, not with yield.")
    if inspect.iscoroutine(outcome):
        return asyncio.new_event_loop().run_until_complete(outcome)
    return outcome


def _define_function(source: str, namespace: dict[str, Any]) -> Any:
    """Wraps the syntax tree, not the text, so lines and strings stay as they were written."""
    try:
        statements = ast.parse(source, FILENAME).body
    except SyntaxError as error:
        raise error.with_traceback(None) from None
    # A function may not hold these, though people write them.
    hoisted = [statement for statement in statements if _needs_module_level(statement)]
    body = [statement for statement in statements if statement not in hoisted]
    # A plan that starts its own event loop must not find ours running, and many need none.
    starts_loop = "asyncio.run(" in source or "run_until_complete(" in source
    needs_loop = "await" in source or "async" in source
    for header in ["def", "async def"] if starts_loop or not needs_loop else ["async def"]:
        tree: Any = ast.parse(f"{header} plan(): pass")
        tree.body[0].body = body or tree.body[0].body
        tree.body[:0] = hoisted
        try:
            code = compile(tree, FILENAME, "exec")
        except SyntaxError:
            if header == "async def":
                raise
        else:
            break
    exec(code, namespace)
    return namespace.pop("plan")


def _needs_module_level(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and (
        statement.module == "__future__" or statement.names[0].name == "*"
    )
