"""Runs a saved tool in the jail: loads its module, calls `main`, and collects the results."""

from __future__ import annotations

import ast
import asyncio
import base64
import contextlib
import functools
import gc
import inspect
import io
import json
import os
import sys
from collections.abc import Callable
from datetime import datetime
from types import ModuleType
from typing import Any

from . import items, sandbox_py, signature, tracebacks
from .file_changes import FileWatch
from .type_hints import MODULE, Unsupported
from .values import encode

MOST_FILES = 100
NO_SUCH_PACKAGE = (
    'A tool names its packages at its top:\n# /// script\n# dependencies = ["NAME"]\n# ///\n'
)

_started_in: list[str] = []


def run(source: str, order: dict[str, Any]) -> dict[str, Any]:
    """Calls the tool's `main`, or only describes its signature if the order has no `arguments`."""
    begin(order)
    main = _load(source, order["filename"])
    try:
        if "arguments" not in order:
            takes, gives = signature.describe(main, source)
            docstring = inspect.getdoc(main) or inspect.getdoc(sys.modules[MODULE]) or ""
            return {"value": {"takes": takes, "gives": gives, "docstring": docstring}}
        arguments = signature.converted(main, source, order["arguments"])
    except Unsupported as error:
        return {"refusal": str(error)}
    try:
        value = _awaited(main(**arguments))
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
        value = None
    return _ending(value, order)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Returns the event loop that the module and its `main` share, as their objects may need."""
    return asyncio.new_event_loop()


def begin(order: dict[str, Any]) -> None:
    """Gives the tool its stored state, and notes the folder whose files are collected later."""
    vars(sandbox_py).update(state=items.State(order["state"]))
    sandbox_py.job.dry_run = order["dry_run"]
    items.are_stored = order["stores_items"]
    for name, moment in order["ticks"].items():
        setattr(sandbox_py.job, name, moment and datetime.fromisoformat(moment).astimezone())
    if event := order["event"]:
        sandbox_py.job.event = sandbox_py.JobEvent(**event)
    if folders := order["writable_folders"]:
        sys.addaudithook(FileWatch(folders, sandbox_py._link))
    _started_in.append(os.getcwd())


def end_notebook(value: Any, order: dict[str, Any]) -> dict[str, str]:
    """Returns a saved notebook's value, state and files as a display, which the host reads."""
    return {"text/plain": encode(_ending(value, order)).decode()}


def _load(source: str, filename: str) -> Callable[..., Any]:
    tracebacks.remember_source(filename, source)
    module = sys.modules[MODULE] = ModuleType(MODULE)
    vars(module).update(asyncio=asyncio, json=json)  # A plan has these two as well.
    sys.argv[0] = filename
    sys.path.insert(0, "")
    code = compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    _awaited(eval(code, vars(module)))
    main: Callable[..., Any] = module.main
    return main


def _awaited(outcome: Any) -> Any:
    return _loop().run_until_complete(outcome) if inspect.isawaitable(outcome) else outcome


def _ending(value: Any, order: dict[str, Any]) -> dict[str, Any]:
    files, left_out = _files(_started_in[0], room) if (room := order["file_bytes"]) else ({}, [])
    state = items.as_json(sandbox_py.state)
    return {"value": value, "state": state, "files": files, "left_out": left_out}


def _flush_open_files() -> None:
    """Writes out what the code has left in the buffers of files that it never closed."""
    for each in gc.get_objects():
        if issubclass(type(each), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(ValueError, OSError):  # It is closed, or the disk is full.
                each.flush()


def _files(folder: str, room: int) -> tuple[dict[str, str], list[str]]:
    """Returns the folder's files in base64 by path, and the paths of some that didn't fit."""
    files: dict[str, str] = {}
    left_out: list[str] = []
    if os.listdir(folder):
        _flush_open_files()
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        for path in (os.path.join(parent, name) for name in sorted(names)):
            if not os.path.isfile(path) or not os.access(path, os.R_OK):
                continue
            if len(files) < MOST_FILES and (size := os.path.getsize(path)) <= room:
                room -= size
                with open(path, "rb") as file:
                    files[os.path.relpath(path, folder)] = base64.b64encode(file.read()).decode()
            elif len(left_out) < MOST_FILES:
                left_out.append(os.path.relpath(path, folder))
    return files, left_out
