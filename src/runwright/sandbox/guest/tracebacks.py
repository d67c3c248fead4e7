"""Plain tracebacks that show the user's code, and none of the machinery around it."""

from __future__ import annotations

import os
import traceback

MACHINERY = (os.path.dirname(__file__), f"{os.sep}IPython{os.sep}", "<frozen importlib")
EVENT_LOOP = f"{os.sep}asyncio{os.sep}"
MOST_CHARACTERS = 50_000
MOST_MESSAGE_CHARACTERS = 2000


def describe(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    reports = [report]
    for each in reports:
        frames = [
            frame
            for frame in each.stack
            if not any(part in frame.filename for part in (*MACHINERY, EVENT_LOOP))
        ]
        each.stack = traceback.StackSummary.from_list(frames)
        members = getattr(each, "exceptions", None) or []
        reports += filter(None, [each.__cause__, each.__context__, *members])
    return shorten("".join(report.format()), MOST_CHARACTERS)


def message_of(error: BaseException) -> str:
    try:
        return str(error)[:MOST_MESSAGE_CHARACTERS]
    except Exception:
        return ""


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"
