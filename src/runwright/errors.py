"""The one family of errors. Each interface turns it into a message, once.

A message names the cause and the fix, and never holds a secret.
"""

import errno
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

MAX_PROBLEMS_SHOWN = 5
MAX_PLACE_SHOWN = 80
MAX_MESSAGE_SHOWN = 300


class RunwrightError(Exception):
    """Work that could not be done, for a reason that the user can act on."""


class InvalidInput(RunwrightError, ValueError):
    """A bad argument, setting or file. Nothing was changed."""


class NotFound(InvalidInput):
    """An unknown id. Another user's id gets the same message."""


class Conflict(InvalidInput):
    """A change that was made against an older version."""


class LimitExceeded(InvalidInput):
    """Input past a stated limit of size, nesting or rate."""


class Unavailable(RunwrightError):
    """Something that runwright needs is missing or down: a key, Node, a jail, the database."""


class DatabaseDown(Unavailable):
    """The database can't be reached or written. Work in progress can be resumed later."""


def explain(error: Exception) -> str:
    """Give what a user may be told about any error. An unexpected one is logged whole."""
    if isinstance(error, RunwrightError):
        return str(error)
    logging.getLogger(__name__).error("A call failed", exc_info=error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The server's disk is full. Free some space, then try again."
    return f"Internal error ({type(error).__name__}). The server's log has the details."


def first_cause(error: Exception) -> Exception:
    """Returns the first error inside an exception group, as a task group raises."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def check_page_limit(limit: int, most: int) -> None:
    """Raises unless a listing can have `limit` entries."""
    if not 1 <= limit <= most:
        raise InvalidInput(f"Give a limit from 1 to {most:,}.")


def describe_problems(error: "ValidationError", label: Callable[[str], str] = str) -> str:
    """The first few, as `place: what is wrong; ...`, with no full stop and none of the input.

    `label` turns a place such as `options.max_usd` into the name that the user knows.
    """
    lines = []
    for problem in error.errors(include_url=False, include_input=False)[:MAX_PROBLEMS_SHOWN]:
        place = label(".".join(map(str, problem["loc"]))[:MAX_PLACE_SHOWN])
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")[:MAX_MESSAGE_SHOWN]
        if problem["type"] == "extra_forbidden":
            message = "Unknown argument"
        lines.append(f"{place}: {message}" if place else message)
    return "; ".join(lines)
