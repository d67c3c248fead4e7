"""Runs a command of runwright that is changed from outside: `altered.py HOW COMMAND…`."""

import json
import os
import struct
import sys
import time
from datetime import UTC, datetime


def without_carried_writes():
    from runwright.gate.carried import CarriedWrites

    CarriedWrites.enter = lambda *_: None


def without_incidents():
    """Approvals stay, since no job would get anything done without its first one."""
    from runwright.alerts.causes import CauseFinder

    find = CauseFinder.find
    CauseFinder.find = lambda *given: [each for each in find(*given) if each.kind == "approval"]


def old_release():
    """Lends the settable clock to 0.2.0, which is on PYTHONPATH, and has it make the jobs."""
    real_time = time.time

    def set_time():
        with open(os.environ["RUNWRIGHT_TEST_CLOCK"], "rb") as file:
            return real_time() + struct.unpack("d", file.read())[0]

    time.time = set_time
    import runwright
    from runwright.store import schema

    assert runwright.__version__ == "0.2.0" and runwright.__file__.startswith(
        os.environ["PYTHONPATH"]
    )
    schema.now.__code__ = (lambda: datetime.fromtimestamp(time.time(), UTC)).__code__
    schema.time, schema.datetime, schema.UTC = time, datetime, UTC
    with runwright.Runwright() as client:
        for name, code, uses, cron, zone in json.load(sys.stdin):
            client.saved.save(name, code, uses=uses)
            client.schedules.create(name, cron, timezone=zone)
    print("ready", flush=True)


if __name__ == "__main__":
    del sys.path[0]
    globals()[sys.argv.pop(1)]()
    from runwright.cli.main import main

    main()
