"""Plain tracebacks that show the user's code, and none of the machinery around it."""

from __future__ import annotations

import linecache
import os
import traceback
from collections.abc import Iterable

MACHINERY = (os.path.dirname(__file__), f"{os.sep}IPython{os.sep}", "<frozen importlib")
EVENT_LOOP = f"{os.sep}asyncio{os.sep}"
GENERATED = "sandbox_py/servers/"
STACK = "_stack_to_show"
"""An exception may have this attribute, with frames to show in place of its own."""
MOST_CHARACTERS = 50_000
MOST_MESSAGE_CHARACTERS = 2000


def remember_source(filename: str, source: str) -> None:
    """Lets tracebacks and `inspect` show the lines of code that is in no file."""
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)


def describe(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack = vars(error).get(STACK, report.stack)
    reports = [report]
    for each in reports:
        each.stack = traceback.StackSummary.from_list(users_frames(each.stack))
        members = getattr(each, "exceptions", None) or []
        reports += filter(None, [each.__cause__, each.__context__, *members])
    return shorten("".join(report.format()), MOST_CHARACTERS)


def users_frames(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [
        frame
        for frame in frames
        if not any(part in frame.filename for part in (*MACHINERY, EVENT_LOOP))
        if not (frame.filename.startswith(GENERATED) and frame.name in ("call", "bind"))
    ]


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
