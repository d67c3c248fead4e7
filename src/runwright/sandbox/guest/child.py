"""Turns a fresh fork of the supervisor into a confined guest process."""

import importlib
import os
import resource
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from . import confine

START_FAILED = 125
HIGHEST_DESCRIPTOR = 4096


def become(
    order: dict[str, Any], setup: dict[str, Any], streams: list[int], *extra: Any
) -> NoReturn:
    """`streams` become descriptors 1, 2, 3 and so on. Nothing else of the supervisor stays open."""
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The supervisor keeps the low numbers taken, so no source is overwritten here.
        for target, source in enumerate(streams, start=1):
            os.dup2(source, target, inheritable=target <= 2 or "command" in order)
        os.closerange(len(streams) + 1, HIGHEST_DESCRIPTOR)
        if sys.platform == "linux":
            confine.prctl(confine.PR_SET_DUMPABLE, 1)
        confine.apply(setup["child_steps"])
        os.chdir(setup["directory"])
        if "command" in order:
            os.execv(order["command"][0], order["command"])
        # V8 reserves far more than it uses, so only Python gets this limit. The watch covers both.
        lower_limit(resource.RLIMIT_DATA, setup["memory_limit"])
        importlib.import_module(f".{order['entry']}", __package__).main(setup, *extra)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(START_FAILED)


def lower_limit(kind: int, value: int) -> None:
    with suppress(ValueError, OSError):  # It is lower already.
        resource.setrlimit(kind, (value, value))
