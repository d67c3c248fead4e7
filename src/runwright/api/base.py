"""The base class of each part of the Python API."""

from runwright.app import App


class UserApi:
    """A group of async methods that act for one user.

    The blocking client wraps every instance, including those that methods return, and offers the
    same methods without `await`.
    """

    def __init__(self, app: App, user: str) -> None:
        self._app = app
        self._user = user
