"""Swaps secrets into requests for their placeholders, and redacts them from replies."""

import base64
import binascii
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from runwright.errors import InvalidInput, Unavailable
from runwright.rights import Rights
from runwright.secret_filter import SecretFilter, spellings
from runwright.settings.hosts import PLACEHOLDER_PREFIX, SecretGrant, join_host
from runwright.settings.secrets import lookup, stored_secrets
from runwright.transport.messages import Request, Upload

MARK = PLACEHOLDER_PREFIX.encode()
MAX_SECRET_BYTES = 16 * 1024


def read_secret(home: Path, name: str) -> bytes:
    """Reads a secret from the home or the server's variable, without the white space around it."""
    value = (lookup(home, name) or "").strip()
    if not value:
        raise Unavailable(
            f"--secret names {name}, but the server has no such variable. "
            f"The operator can store it with `runwright secrets set {name}`."
        )
    if not value.isprintable() or len(value.encode()) > MAX_SECRET_BYTES:
        raise Unavailable(
            f"The server's variable {name} can't go in a header. A secret is one line of at "
            f"most {MAX_SECRET_BYTES:,} bytes."
        )
    return value.encode()


def basic_login(name: bytes, value: bytes) -> bytes | None:
    """Returns the `user:password` of a basic authentication header, or None."""
    if name.lower() != b"authorization" or value[:6].lower() != b"basic ":
        return None
    try:
        return base64.b64decode(value[6:].strip(), validate=True)
    except binascii.Error:
        return None


def has_placeholder(name: bytes, value: bytes) -> bool:
    return MARK in (basic_login(name, value) or value)


class Secrets:
    """The server's secrets. Every reply is searched for all, since a host may have stored one."""

    def __init__(self, home: Path, grants: Iterable[str]) -> None:
        self._home = home
        self._grants: dict[bytes, list[SecretGrant]] = {}
        for grant in map(SecretGrant.parse, grants):
            self._grants.setdefault(grant.placeholder.encode(), []).append(grant)
        self._values: dict[bytes, bytes] = {}
        self._problems: dict[bytes, str] = {}
        self._redactor = SecretFilter({})
        self._stored: object = None

    def check(self, request: Request, user: str, rights: Rights) -> None:
        """Raises if a request has a placeholder that this user may not send to its host."""
        if not self._grants:
            return
        self._read_values()
        body = request.body.start if isinstance(request.body, Upload) else request.body
        values = (basic_login(name, value) or value for name, value in request.headers)
        head, origin = b"\n".join([request.target, *values]), request.origin
        for placeholder, grants in self._grants.items():
            if placeholder not in head and placeholder not in body:
                continue
            name = grants[0].name
            if not any(grant.admits(user) for grant in grants):
                raise InvalidInput(f"--secret limits {name} to other users.")
            own = [each for each in rights.secrets_of(user) if each.name == name]
            if not own:
                raise InvalidInput(f"This work was not given the secret {name}.")
            if not any(grant.pattern.matches(origin.host, origin.port) for grant in own):
                hosts = ", ".join(str(grant.pattern) for grant in own)
                raise InvalidInput(
                    f"{name} may be sent only to {hosts}. The operator can add a host with "
                    f"--secret {name}@{join_host(origin.host, origin.port)}."
                )
            if placeholder in self._problems:
                raise Unavailable(self._problems[placeholder])

    def swap(self, request: Request) -> tuple[Request, SecretFilter]:
        """Returns the request with its secrets filled in, and the redactor for its reply.

        Call `check` first. The path and the body keep their placeholders, since hosts store and
        publish those.
        """
        if self._grants:
            self._read_values()  # A request may have waited for approval since its check.
        if not self._values:
            return request, self._redactor
        headers, logins = [], {}
        for name, value in request.headers:
            if (login := basic_login(name, value)) and MARK in login:
                token = base64.b64encode(self._filled(login))
                logins[token] = value[6:].strip()
                headers.append((name, b"Basic " + token))
            else:
                headers.append((name, self._filled(value)))
        path, mark, query = request.target.partition(b"?")
        target = path + mark + self._filled(query, is_query=True)
        return replace(request, target=target, headers=headers), self._redactor.with_more(logins)

    def _read_values(self) -> None:
        """Reads the secrets if one has changed. Replies are still searched for the old values."""
        if (stored := stored_secrets(self._home)) is self._stored:
            return
        self._stored, self._values, self._problems = stored, {}, {}
        for placeholder, (grant, *_) in self._grants.items():
            try:
                self._values[placeholder] = value = read_secret(self._home, grant.name)
                self._redactor = self._redactor.with_more(spellings(value, placeholder))
            except Unavailable as problem:
                self._problems[placeholder] = str(problem)

    def _filled(self, text: bytes, *, is_query: bool = False) -> bytes:
        if MARK in text:
            for placeholder, value in self._values.items():
                spelled = quote(value, safe="").encode() if is_query else value
                text = text.replace(placeholder, spelled)
        return text
