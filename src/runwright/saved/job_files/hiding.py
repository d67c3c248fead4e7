"""Keeps secrets out of exported files."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar, cast

from sqlalchemy import Connection, select

from runwright.gate.redaction import (
    CREDENTIAL_NAME,
    KNOWN_KEY,
    REDACTED,
    SHORTEST_VARIABLE,
    Redactor,
)
from runwright.gate.results import ToolResult
from runwright.rights import Rights
from runwright.saved.job_files.records import RuleEntry, ScheduleEntry, StateFile
from runwright.settings.hosts import PLACEHOLDER_PREFIX, SecretGrant
from runwright.settings.secrets import lookup, stored_secrets
from runwright.store.tables.saved import schedules

Entry = TypeVar("Entry", ScheduleEntry, RuleEntry)

# A name that is given a long text with digits, and with nothing that a sentence or a path has.
_ASSIGNED_KEY = re.compile(
    r"""\b([\w-]{1,80})["']? ?[:=] ?["'](?:[A-Za-z]+ )?(?=[^"']{0,200}\d)([\w.+=~-]{20,})["']"""
)
_KEY_IN_URL = re.compile(
    r"://[^\s/:@]{0,200}:[\w.~%!*+=-]{8,500}@"
    r"|[?&]\w{0,20}(?:key|token|secret)=(?=[\w.~%-]{0,200}\d)[\w.~%-]{20,}",
    re.IGNORECASE,
)


class SecretHider:
    """Finds secrets by the values that this process knows, and by the names beside them."""

    def __init__(self, connection: Connection, home: Path, rights: Rights, user: str) -> None:
        granted = (SecretGrant.parse(each).name for each in rights.secret)
        names = {*rights.pass_env, *granted, *stored_secrets(home)}
        values = [lookup(home, name) for name in names]
        values += connection.scalars(select(schedules.c.secret).filter_by(owner=user))
        self._values = [each for each in values if each and len(each) >= SHORTEST_VARIABLE]
        self._redact = Redactor(())

    def hidden(self, entry: Entry) -> Entry:
        """Returns the entry with a mark in the place of each secret."""
        fields = {"arguments", "fixed", "match"} & dict(entry).keys()
        changes = {name: self._redact(self._without_known(getattr(entry, name))) for name in fields}
        return entry.model_copy(update=changes)

    def without_credentials(self, state: StateFile) -> StateFile:
        """Redacts the carried writes, which may hold keys, cookies or new tokens."""
        carried = []
        for each in state.carried:
            result = each.result and self._redact.result(cast(ToolResult, each.result))
            arguments = self._redact(self._without_known(each.arguments))
            carried.append(each.model_copy(update={"arguments": arguments, "result": result}))
        return state.model_copy(update={"carried": carried})

    def line_with_secret(self, text: str, *, guesses: bool) -> int | None:
        """Finds a secret in a file that would no longer work if that were replaced.

        With `guesses`, a value that only looks like one counts too.
        """
        places = [text.index(each) for each in self._values if each in text]
        for found in _ASSIGNED_KEY.finditer(text) if guesses else ():
            if CREDENTIAL_NAME.search(found[1]) and PLACEHOLDER_PREFIX not in found[2]:
                places.append(found.start())
        unnamed = (*_KEY_IN_URL.finditer(text), *KNOWN_KEY.finditer(text)) if guesses else ()
        places += [each.start() for each in unnamed if PLACEHOLDER_PREFIX not in each[0]]
        return text.count("\n", 0, min(places)) + 1 if places else None

    def _without_known(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._without_known(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._without_known(each) for each in value]
        is_secret = isinstance(value, str) and any(each in value for each in self._values)
        return REDACTED if is_secret else value


def has_mark(entry: ScheduleEntry | RuleEntry) -> bool:
    return REDACTED in json.dumps(entry.model_dump())
