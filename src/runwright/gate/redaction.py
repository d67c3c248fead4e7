"""Removes credentials, cookies and passed variables from calls that are kept only to be shown."""

import base64
import json
import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus

from sqlalchemy import ColumnElement, Connection, select, update

from runwright.gate.results import ToolResult, is_raw_reply
from runwright.settings.hosts import PLACEHOLDER_PREFIX
from runwright.store.tables.approvals import approvals

REDACTED = "[redacted]"
SHORTEST_VARIABLE = 8
"""A shorter value, such as `1` or `UTC`, is no key, and would be found in unrelated text."""

_NAME = (
    r"(?:token|secret|password|passwd|passphrase|authorization|cookies?|credentials?"
    r"|(?:api|access|private|secret|subscription)[-_]?key)"
)
CREDENTIAL_NAME = re.compile(rf"(?:{_NAME}|[-_]auth|^auth)$", re.IGNORECASE)
CREDENTIAL_IN_TEXT = re.compile(
    rf"""
    ( {_NAME} \\{{0,3}}["'] :\ ? \\{{0,3}}["'] ) [^"'\\]+               # JSON, or Python's repr
    | ( (?:{_NAME} | [?&](?:key|sig|code) | signature) = ["']? ) [^\s"'&\\]+  # a query or a form
    | ( (?:authorization|cookie|api-key) :\ ) [^\r\n"'\\]+              # a header's line
    | ( \bbearer\ ) [\w.~+/=-]{{16,}}
    | ( ://[^\s/:@]{{0,200}}: ) [^\s/@]{{1,500}} (?=@)                  # a URL's password
    """,
    re.IGNORECASE | re.VERBOSE,
)
KNOWN_KEY = re.compile(
    r"\b(?:sk[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-)(?=[\w-]{0,200}[\dA-Z])[\w-]{16,}"
)
"""The keys of OpenAI, Stripe, GitHub, GitLab and Slack, which need no name beside them."""
PLACEHOLDER = re.compile(rf"(\w+ )?{PLACEHOLDER_PREFIX}\w+")
"""A secret's placeholder is harmless, and shows which secret a call used."""


class Redactor:
    """Finds credentials by the names beside them, and passed variables by their values."""

    def __init__(self, pass_env: Iterable[str]) -> None:
        replacements: dict[str, str] = {}
        for name in pass_env:
            if len(value := os.environ.get(name, "").strip()) >= SHORTEST_VARIABLE:
                raw = os.fsencode(value)
                spellings = (quote(raw), quote(raw, ""), quote_plus(raw), json.dumps(value)[1:-1])
                replacements |= dict.fromkeys((value, *spellings), f"[{name}]")
        self._longest_first = sorted(replacements.items(), key=lambda each: -len(each[0]))

    def __call__(self, value: Any) -> Any:
        """Returns a redacted copy of a JSON value."""
        if isinstance(value, str):
            text = KNOWN_KEY.sub(REDACTED, self.without_variables(value))
            return CREDENTIAL_IN_TEXT.sub(_without_value, text)
        if isinstance(value, dict):
            return {self(key): self._named(key, each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            if len(value) == 2 and isinstance(value[0], str):  # It may be a header.
                return [self(value[0]), self._named(*value)]
            return [self(each) for each in value]
        return value

    def without_variables(self, text: str) -> str:
        for spelling, name in self._longest_first:
            text = text.replace(spelling, name)
        return text

    def result(self, result: ToolResult) -> ToolResult:
        """Redacts a call's result, including the base64 body of an HTTP reply."""
        redacted: ToolResult = self(result)
        if is_raw_reply(result) and (body := (result["data"] or {}).get("body")):
            text = self(base64.b64decode(body).decode(errors="surrogateescape"))
            data = text.encode(errors="surrogateescape")
            redacted["data"]["body"] = base64.b64encode(data).decode()
        return redacted

    def _named(self, name: object, value: Any) -> Any:
        is_harmless = not value or isinstance(value, int | float) or _is_placeholder(value)
        return self(value) if is_harmless or not CREDENTIAL_NAME.search(str(name)) else REDACTED


def redact_approvals(connection: Connection, which: ColumnElement[bool], redact: Redactor) -> None:
    """Redacts approvals whose calls have been sent, or never will be."""
    names = ("arguments", "edited", "earlier", "change")
    query = select(approvals.c.id, *approvals.c[names]).where(which)
    for row in connection.execute(query).all():
        stored = {name: json.loads(text) for name in names if (text := getattr(row, name))}
        if (redacted := redact(stored)) != stored:
            texts = {name: json.dumps(value) for name, value in redacted.items()}
            connection.execute(update(approvals).filter_by(id=row.id), texts)


def _is_placeholder(value: object) -> bool:
    return isinstance(value, str) and PLACEHOLDER.fullmatch(value) is not None


def _without_value(match: re.Match[str]) -> str:
    name = match[match.lastindex or 0]
    return match[0] if _is_placeholder(match[0][len(name) :]) else name + REDACTED
