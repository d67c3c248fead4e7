"""The base class of each part of the Python API."""

import logging
from contextlib import AbstractContextManager

from runwright.app import App
from runwright.work import WorkContext

logger = logging.getLogger(__name__)


def logging_notices() -> AbstractContextManager[WorkContext]:
    """Log a warning when a call in the block waits for its turn, or a write of it is in doubt."""
    return WorkContext(on_notice=logger.warning).entered()


class UserApi:
    """A group of async methods that act for one user.

    The blocking client wraps every instance, including those that methods return, and offers the
    same methods without `await`.
    """

    def __init__(self, app: App, user: str) -> None:
        self._app = app
        self._user = user
