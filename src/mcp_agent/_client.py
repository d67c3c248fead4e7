"""The runwright client that all of this package's functions share."""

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


class _SharedClient:
    """Keeps one client for the current environment variables.

    When a program changes one of them, a new client takes over, and the old one is closed once its
    calls have ended.
    """

    def __init__(self) -> None:
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock = threading.Condition()
        self._callers: Counter[threading.Thread] = Counter()
        self._environment: list[str | None] = []
        self._current: Runwright | None = None
        self._references: Counter[Runwright] = Counter()

    @contextmanager
    def in_use(self) -> Iterator[Runwright]:
        client, caller = self._acquire(), Counter([threading.current_thread()])
        with self._lock:
            self._callers += caller
        try:
            yield client
        finally:
            with self._lock:
                self._callers -= caller
                self._lock.notify_all()
            self._release(client)

    def close(self) -> None:
        """Stop the sandboxes and servers now. The next call starts them again."""
        with self._lock:
            retired, self._current = self._current, None
        if retired:
            self._release(retired)

    def _await_callers(self) -> None:
        """Wait at exit for the calls of non-daemon threads, before their client is closed."""
        with self._lock:
            self._lock.wait_for(lambda: all(thread.daemon for thread in self._callers))

    def _acquire(self) -> Runwright:
        environment, retired = [os.environ.get(name) for name in VARIABLES], None
        with self._lock:
            if self._current is None or environment != self._environment:
                # Every call names its user, so a bad TB_USER_ID is no obstacle here.
                retired, self._current = self._current, Runwright(user="dev-local")
                # Later hooks run first, so this runs before the hook that closes the client.
                threading._register_atexit(self._await_callers)  # type: ignore[attr-defined]
                self._environment = environment
                self._references[self._current] += 1
            client = self._current
            self._references[client] += 1
        if retired:
            self._release(retired)
        return client

    def _release(self, client: Runwright) -> None:
        with self._lock:
            self._references -= Counter([client])
            is_unused = client not in self._references
        if is_unused:
            client.close()


_shared = _SharedClient()
close = _shared.close


@contextmanager
def client_for(user_id: str) -> Iterator[Any]:
    """Lend the shared client, acting for this user."""
    user = normalize_user(user_id)
    with _shared.in_use() as client:
        yield client.as_user(user)
