"""The one family of errors. Each door turns it into a message, once.

A message names the cause and the fix, and never holds a secret.
"""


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
