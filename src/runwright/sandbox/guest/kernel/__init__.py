"""A notebook's Python kernel: runs cells in turn, and keeps a snapshot of its variables."""

from __future__ import annotations

import ast
import atexit
import gc
import io
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from .. import tracebacks
from ..bridge import Bridge
from ..link import Link
from ..status import Status
from .event_loop import KernelLoop
from .frontend import Frontend
from .shell import create_shell
from .snapshots import Snapshots
from .variables import VariableStore

# Variables of these types are freed last at an orderly end, since a finalizer may use them.
DEFINITIONS = (ModuleType, type, FunctionType, str, PurePath)


class KernelProcess:
    def __init__(self, setup: dict[str, Any]) -> None:
        self._status = Status()
        self._link = Link(setup["message_limit"])
        self._bridge = Bridge(self._link)
        self._frontend = Frontend(self._link, setup["display_limit"])
        self._shell = create_shell(self._link, self._frontend)
        self._loop = KernelLoop(self._shell.user_ns)
        self._shell.loop_runner = self._loop.run
        sys.path.insert(0, "")
        self._variables = VariableStore(self._shell, **setup["variables"])
        self._snapshots = Snapshots(self._status, self._variables)
        self._in_cell = False
        signal.signal(signal.SIGINT, self._interrupt)
        gc.freeze()

    def serve(self) -> None:
        self._link.send("ready")
        while True:
            loop = self._loop.current()
            with self._snapshots.saving_when_idle(loop):
                order = self._link.next_order(loop)
            getattr(self, f"_on_{order['action']}")(order)

    def _on_restore(self, order: dict[str, Any]) -> None:
        started = time.monotonic()
        report = self._variables.load(is_retry=order["is_retry"], give_up=order["give_up"])
        self._link.check_limits(started)
        self._link.send("done", token=order["token"], exit_code=0, result=report)

    def _on_cell(self, order: dict[str, Any]) -> None:
        started = time.monotonic()
        self._status.begin_cell()
        self._bridge.servers.begin_cell()
        self._loop.current()
        try:
            self._in_cell = True
            error = self._shell.execute(order["source"], order["name"])
            self._in_cell = False
        except KeyboardInterrupt as interrupt:
            self._in_cell, error = False, interrupt
        self._link.exit_if_forked(1 if error else 0)
        self._frontend.end_cell()
        self._link.check_limits(started)
        self._variables.note_cell(order["name"])
        self._link.send("done", token=order["token"], notice=self._shell.notice, **_outcome(error))
        # The reply has been sent, so the caller doesn't wait for the snapshot.
        self._snapshots.after_cell(time.monotonic() - started)
        if not self._link.wait_for_input(0):
            self._rehearse()

    def _rehearse(self) -> None:
        """Compile a small cell, and throw it away.

        After a snapshot's fork, the first write to each page copies it. This has the copying done
        now for many of the pages that every cell writes to, while nobody waits.
        """
        with suppress(Exception):
            manager = TransformerManager()  # type: ignore[no-untyped-call]
            source = manager.transform_cell("_rehearsal_(1 + 0)")
            self._shell.prefilter_manager.prefilter_lines(source)  # type: ignore[union-attr]
            self._shell.should_run_async(source, transformed_cell=source)
            compile(ast.parse(source), "rehearsal", "exec")
            self._variables.describe_last_cell()
            self._link.encode("done", exit_code=0)

    def _on_exit(self, order: dict[str, Any]) -> None:
        if order["save"]:
            self._snapshots.save()
        try:
            self._close_files()
        finally:
            os._exit(0)

    def _close_files(self) -> None:
        """Flushes files, runs `atexit` functions and frees variables, as a script's end does."""
        variables = self._shell.user_ns
        for stream in [each for each in variables.values() if issubclass(type(each), io.IOBase)]:
            with suppress(Exception):
                stream.flush()
        atexit.unregister(self._shell.atexit_operations)
        if workers := sys.modules.get("multiprocessing.util"):
            atexit.unregister(workers._exit_function)  # It would wait for idle workers.
        atexit._run_exitfuncs()
        # IPython keeps earlier cells' values and the last error, which may hold a handle.
        self._shell.displayhook.flush()  # type: ignore[no-untyped-call]
        self._shell.user_ns_hidden.clear()
        self._shell.last_execution_result = sys.last_value = sys.last_traceback = None
        for kept in (DEFINITIONS, ModuleType):
            for name in reversed(list(variables)):
                if not issubclass(type(variables.get(name)), kept) and name != "__builtins__":
                    variables.pop(name, None)
            gc.collect()

    def _interrupt(self, *_: object) -> None:
        if self._in_cell:
            raise KeyboardInterrupt


def _outcome(error: BaseException | None) -> dict[str, Any]:
    exited = isinstance(error, SystemExit)
    if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
        return {"exit_code": int(error.code or 0) % 256, "exited": True}
    if error is None:
        return {"exit_code": 0}
    raised = {"name": type(error).__name__, "message": tracebacks.message_of(error)}
    if isinstance(error, ModuleNotFoundError) and isinstance(error.name, str):
        raised["missing_module"] = error.name
    if isinstance(error, FileNotFoundError) and error.filename is not None:
        raised["missing_file"] = str(error.filename)
    return {"exit_code": 1, "error": raised, "exited": exited}


def main(setup: dict[str, Any]) -> None:
    KernelProcess(setup).serve()
