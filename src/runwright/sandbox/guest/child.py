"""Turns a fresh fork of the supervisor into a confined guest process."""

import json
import os
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

from . import confine, startup

START_FAILED = 125
HIGHEST_DESCRIPTOR = 4096
BOOT = os.path.join(os.path.dirname(__file__), "boot.py")


def become(order: dict[str, Any], setup: dict[str, Any], streams: list[int]) -> NoReturn:
    """`streams` become descriptors 1, 2, 3 and so on. Nothing else of the supervisor stays open."""
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The supervisor keeps the low numbers taken, so no source is overwritten here.
        for target, source in enumerate(streams, start=1):
            os.dup2(source, target)
        os.closerange(len(streams) + 1, HIGHEST_DESCRIPTOR)
        if sys.platform == "linux":
            confine.prctl(confine.PR_SET_DUMPABLE, 1)
            # Node reaps no children but its own, so it can adopt its orphans without noticing.
            confine.prctl(confine.PR_SET_CHILD_SUBREAPER, "command" in order)
        confine.apply(setup["child_steps"])
        os.chdir(setup["directory"])
        os.environ.clear()
        os.environ.update(setup["environment"])
        if "command" in order:
            os.execv(order["command"][0], order["command"])
        guest = {**setup["guest"], **order, "private_descriptors": [*range(3, len(streams) + 1)]}
        if python := setup["python"]:
            os.execv(python, [python, "-X", "utf8", BOOT, "startup", json.dumps(guest)])
        time.tzset()
        startup.main(guest)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(START_FAILED)
