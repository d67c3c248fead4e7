"""Reads from an HTTP error whether to try again, and when."""

import contextlib
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

# These statuses mean that the server lacks the method or protocol, so a retry can't help.
PERMANENT = (501, 505)


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status not in PERMANENT)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Returns the seconds that a server asks a client to wait, or None if it doesn't ask."""
    with contextlib.suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    given = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(given))
    with contextlib.suppress(ValueError, OverflowError):
        if date := parsedate_tz(given):
            return max(0.0, mktime_tz(date) - time.time())
    return None
