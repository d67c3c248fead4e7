"""Ways to test time limits and pauses that hold on a machine of any speed."""

import json
import runpy
import sys
from pkgutil import resolve_name

import psutil
from sqlalchemy import text

from runwright import work


def skip_ahead(seconds):
    """Moves on the clock by which this process limits code and calls.

    So a test can give a limit that no stall reaches, and pass it at the moment that it means.
    A limit notices within `TICK_SECONDS`.
    """
    awake = work.awake_seconds()
    work._last_reading = (work._last_reading[0], awake + seconds)


def runwright_with(constants):
    """Gives the command for a runwright whose constants, each as `module:NAME`, are changed."""
    return [sys.executable, __file__, json.dumps(constants)]


def freeze(pid, db):
    """Stops a process at a moment when it holds no lock in the database."""
    process = psutil.Process(pid)
    writers = text(
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE datname = current_database() AND backend_xid IS NOT NULL"
    )
    while True:
        with db.writing() as connection:  # On SQLite, that keeps every other writer out.
            process.suspend()
            while process.status() != psutil.STATUS_STOPPED:
                pass
            if db.is_sqlite or not connection.scalar(writers):
                return
        process.resume()


if __name__ == "__main__":
    del sys.path[0]
    for name, value in json.loads(sys.argv.pop(1)).items():
        module, _, constant = name.partition(":")
        assert resolve_name(name) != value
        setattr(resolve_name(module), constant, value)
    runpy.run_module("runwright", run_name="__main__", alter_sys=True)
