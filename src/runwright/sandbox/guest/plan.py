"""Runs one plan, program or saved tool, in a process that is then thrown away."""

from __future__ import annotations

import ast
import asyncio
import atexit
import gc
import importlib
import inspect
import json
import os
import random
import signal
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import suppress
from types import ModuleType
from typing import Any

from . import failures, startup, tool, tracebacks
from .bridge import Bridge
from .link import Link
from .plan_source import FILENAME, compile_plan
from .values import encode

# Work is done ahead only after this pause, so that a waiting plan isn't held up.
IDLE_AFTER_SECONDS = 0.05
REHEARSAL = "from json import dumps\nrow = {'a': [n + 1 for n in range(2)]}\nreturn dumps(row)"
NO_SUCH_PACKAGE = "Plans have the packages of --plan-packages, and those of --python.\n"


def main(setup: dict[str, Any]) -> None:
    link = Link(setup["message_limit"])
    Bridge(link, with_tool_caller=os.environ.get("TB_DISABLE_SANDBOX_CALLER") != "1")
    link.send("ready")
    _prepare_while_idle(link, setup["import_ahead"])

    order = link.next_order()
    started = time.monotonic()
    startup.note_working_folder()
    if order.get("seed"):
        random.seed(order["seed"])
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(asyncio=asyncio, json=json)
    vars(module).update(order.get("variables", {}))
    report = None
    failures.be_strict()
    try:
        if "tool" in order:
            result = tool.run(order["source"], order["tool"])
        else:
            result = _run(order["source"], vars(module), as_function=order["as_function"])
        link.exit_if_forked(0)
        # A failed result counts as checked if it is returned, but not if it is put in `state`.
        if "tool" in order and "value" in result:
            result["value"] = failures.passed_on(result["value"])
        with failures.unseen(when="tool" in order):
            done = link.encode("done", token=order["token"], exit_code=0, result=result)
        if result is None:
            _join_threads()
        failures.before_end()
    except BaseException as error:
        link.exit_if_forked(1)
        advice = tool.NO_SUCH_PACKAGE if "tool" in order else NO_SUCH_PACKAGE
        advice = advice if isinstance(error, ModuleNotFoundError) else ""
        report = tracebacks.describe(error) + advice
    link.check_limits(started)
    _finalize(vars(module))  # This also frees, and so reveals, the calls that were never awaited.
    unchecked = failures.take_unchecked()
    if report is not None:
        report += failures.listed(unchecked)
    elif unchecked and order.get("as_function", True):
        report = tracebacks.describe(failures.as_error(unchecked))
    if report is not None:
        done = link.encode("done", token=order["token"], exit_code=1, report=report)
    link.write(done)
    while True:
        signal.pause()


def _prepare_while_idle(link: Link, packages: list[str]) -> None:
    """Imports packages and runs a small plan, unless the order comes first.

    A fork copies each page at its first write, and the small plan has that done for many pages.
    """
    for name in packages:
        if link.wait_for_input(IDLE_AFTER_SECONDS):
            return
        with suppress(Exception):  # The plan's own import reports it.
            importlib.import_module(name)
    if not link.wait_for_input(IDLE_AFTER_SECONDS):
        encode(json.loads(compile_plan(REHEARSAL, {})()))


def _run(source: str, namespace: dict[str, Any], *, as_function: bool) -> Any:
    if source.lstrip("\r\n")[:1] in (" ", "\t"):
        source = textwrap.dedent(source.replace("\r\n", "\n"))
    source = source.removeprefix("\ufeff")
    tracebacks.remember_source(FILENAME, source)
    sys.argv[0] = FILENAME
    if not as_function:
        code = compile(source, FILENAME, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return _awaited(eval(code, namespace))
    sys.path.insert(0, "")
    if "__file__" in source or "__main__" in source:
        # A script may read itself, and `multiprocessing` runs it again in spawned workers.
        namespace["__file__"] = os.path.join(tempfile.gettempdir(), FILENAME)
        with open(namespace["__file__"], "w", errors="replace") as file:
            file.write(source)
    try:
        return _awaited(compile_plan(source, namespace)())
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
        return None


def _awaited(outcome: Any) -> Any:
    if inspect.iscoroutine(outcome):
        return asyncio.new_event_loop().run_until_complete(outcome)
    return outcome


def _join_threads() -> None:
    """Waits for the plan's threads, as a script does. This is for plans that return nothing."""
    if threading.active_count() > 1:
        threading._shutdown()  # type: ignore[attr-defined]


def _finalize(namespace: dict[str, Any]) -> None:
    """Runs the `atexit` functions and flushes files by freeing them, as Python's exit does."""
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None  # Threads that still run will miss their variables.
    for name in reversed(list(namespace)):
        if not name.startswith("__"):
            namespace.pop(name, None)
    gc.collect(1)
