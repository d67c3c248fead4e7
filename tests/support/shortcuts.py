"""Spares each app of a test the work that a user's process does only once."""

import os

from sqlalchemy import Engine
from sqlalchemy.util import LRUCache

# `service` is imported first so that it keeps the real self-test, for `doctor`.
from runwright.sandbox import selection, service  # noqa: F401

TESTED_JAILS = "TEST_TESTED_JAILS"
"""The variable that names the jails whose self-test has passed. Forked processes read it too."""

self_test = selection.self_test


class SharedStatements(LRUCache):
    """Keeps compiled statements for each kind of database, and not for each engine."""

    def get(self, key, default=None):
        return super().get((type(key[0]), *key[1:]), default)

    def __setitem__(self, key, compiled):
        super().__setitem__((type(key[0]), *key[1:]), compiled)


async def self_test_unless_passed(settings, backend):
    has_passed = backend.name in os.environ.get(TESTED_JAILS, "").split()
    return None if has_passed else await self_test(settings, backend)


def take_shortcuts():
    statements = SharedStatements(3000)
    Engine._compiled_cache = property(lambda _engine: statements, lambda _engine, _own: None)
    selection.self_test = self_test_unless_passed
