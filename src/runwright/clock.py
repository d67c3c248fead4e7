"""The one clock by which schedules fire, approvals expire and old records are pruned.

It is the system's, unless a test has set it with `runwright.testing.Clock`. A variable then names a
file that holds the offset, so that every process on the home sees the same time.
"""

import os
import struct
from datetime import UTC, datetime, timedelta

VARIABLE = "RUNWRIGHT_TEST_CLOCK"
OFFSET = struct.Struct("d")
"""The file's content: the seconds that the clock is ahead."""
SET_CLOCK_POLL_SECONDS = 0.02
CORRECTION = timedelta(seconds=30)
"""A stored time that is further ahead means that the clock has been set back."""


def now() -> datetime:
    if path := os.environ.get(VARIABLE):
        with open(path, "rb") as file:
            return datetime.now(UTC) + timedelta(seconds=OFFSET.unpack(file.read())[0])
    return datetime.now(UTC)


def pause_until(moment: datetime | None, longest: float) -> float:
    """The seconds to sleep before looking at the clock again, which may have been set meanwhile."""
    longest = SET_CLOCK_POLL_SECONDS if VARIABLE in os.environ else longest
    return longest if moment is None else max(0, min((moment - now()).total_seconds(), longest))


def local_time(moment: datetime, *, seconds: bool = False, zone: bool = False) -> str:
    """Writes a time for a person in this machine's zone, as in `2027-03-01 09:00`."""
    pattern = "%Y-%m-%d %H:%M" + (":%S" if seconds else "") + (" %Z" if zone else "")
    return moment.astimezone().strftime(pattern)
