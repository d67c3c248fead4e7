"""The one runwright client behind these functions, which take none as an argument."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runwright import Runwright
from runwright.sandbox.environment import ALWAYS_PASSED
from runwright.settings import Settings, variable_names
from runwright.settings.core import normalize_user

VARIABLES = (
    *(name for field in Settings.model_fields if field != "user" for name in variable_names(field)),
    *ALWAYS_PASSED,
)


class _Shared:
    """Programs set variables between calls. Then a new client takes over, and the old one is
    closed as soon as its calls have ended."""

    def __init__(self) -> None:
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._environment: list[str | None] = []
        self._current: Runwright | None = None
        self._holders: Counter[Runwright] = Counter()

    def acquire(self) -> Runwright:
        environment, retired = [os.environ.get(name) for name in VARIABLES], None
        with self._lock:
            if self._current is None or environment != self._environment:
                # Every call names its user, so a bad TB_USER_ID is no obstacle here.
                retired, self._current = self._current, Runwright(user="dev-local")
                self._environment = environment
                self._holders[self._current] += 1
            client = self._current
            self._holders[client] += 1
        if retired:
            self.release(retired)
        return client

    def release(self, client: Runwright) -> None:
        with self._lock:
            self._holders -= Counter([client])
            is_unused = client not in self._holders
        if is_unused:
            client.close()

    def close(self) -> None:
        """Stop the sandboxes and servers now. The next call starts them again."""
        with self._lock:
            retired, self._current = self._current, None
        if retired:
            self.release(retired)


_shared = _Shared()
close = _shared.close


@contextmanager
def client_for(user_id: str) -> Iterator[Any]:
    user = normalize_user(user_id)
    client = _shared.acquire()
    try:
        yield client.as_user(user)
    finally:
        _shared.release(client)
