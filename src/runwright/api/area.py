"""What the parts of the API share."""

from runwright.app import App


class Area:
    """Async methods that act for one user. The blocking client offers each without `await`.

    It does so too for an `Area` that a method returns, such as a handle on one notebook.
    """

    def __init__(self, app: App, user: str) -> None:
        self._app = app
        self._user = user
