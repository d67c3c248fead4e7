"""Reads from an HTTP error whether to try again, and when."""

import contextlib
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

# The server lacks the method or the protocol, and will lack it next time too.
PERMANENT = (501, 505)


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status not in PERMANENT)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks to wait, if it does."""
    with contextlib.suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    given = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(given))
    with contextlib.suppress(ValueError, OverflowError):
        if date := parsedate_tz(given):
            return max(0.0, mktime_tz(date) - time.time())
    return None
