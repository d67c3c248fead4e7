"""Puts secrets in the place of their placeholders, on the way out."""

import base64
import binascii
import os
from dataclasses import dataclass, replace
from urllib.parse import quote_from_bytes

from runwright.errors import InvalidInput, Unavailable
from runwright.network.blanking import Blanker, spellings
from runwright.network.messages import Request, Upload
from runwright.rights import Rights
from runwright.settings import Settings
from runwright.settings.hosts import PLACEHOLDER_PREFIX, SecretGrant, join_host

MARK = PLACEHOLDER_PREFIX.encode()
MAX_SECRET_BYTES = 16 * 1024


@dataclass(frozen=True)
class Swapped:
    request: Request
    has_secret: bool
    blanker: Blanker
    """For its reply."""


def read_secret(name: str) -> bytes:
    """The white space around it is dropped, as when it was read from a file."""
    value = os.environ.get(name, "").strip()
    if not value:
        raise Unavailable(
            f"--secret names {name}, but the server has no such variable. "
            "The operator must set it, and start runwright again."
        )
    if not value.isprintable() or len(value.encode()) > MAX_SECRET_BYTES:
        raise Unavailable(
            f"The server's variable {name} can't go in a header. A secret is one line of at "
            f"most {MAX_SECRET_BYTES:,} bytes."
        )
    return value.encode()


def basic_login(name: bytes, value: bytes) -> bytes | None:
    """The `user:password` in a header, if it has one."""
    if name.lower() != b"authorization" or value[:6].lower() != b"basic ":
        return None
    try:
        return base64.b64decode(value[6:].strip(), validate=True)
    except binascii.Error:
        return None


def has_placeholder(name: bytes, value: bytes) -> bool:
    return MARK in (basic_login(name, value) or value)


class Secrets:
    """All of the server's. Every reply is searched for each: a host may have stored one."""

    def __init__(self, settings: Settings) -> None:
        self._grants: dict[bytes, list[SecretGrant]] = {}
        for grant in map(SecretGrant.parse, settings.secret):
            self._grants.setdefault(grant.placeholder.encode(), []).append(grant)
        self._values: dict[bytes, bytes] = {}
        self._problems: dict[bytes, str] = {}
        stand_ins: dict[bytes, bytes] = {}
        for placeholder, (grant, *_) in self._grants.items():
            try:
                self._values[placeholder] = value = read_secret(grant.name)
                stand_ins |= spellings(value, placeholder)
            except Unavailable as problem:
                self._problems[placeholder] = str(problem)
        self._blanker = Blanker(stand_ins)

    def check(self, request: Request, user: str, rights: Rights) -> None:
        """Raises if it has a placeholder that this user may not send to this host."""
        if not self._grants:
            return
        body = request.body.start if isinstance(request.body, Upload) else request.body
        values = (basic_login(name, value) or value for name, value in request.headers)
        head, origin = b"\n".join([request.target, *values]), request.origin
        for placeholder, grants in self._grants.items():
            if placeholder not in head and placeholder not in body:
                continue
            if not any(grant.admits(user) for grant in grants):
                raise InvalidInput(f"--secret limits {grants[0].name} to other users.")
            if not (
                own := [each for each in rights.secrets_of(user) if each.name == grants[0].name]
            ):
                raise InvalidInput(f"This work was not given the secret {grants[0].name}.")
            if not any(grant.pattern.matches(origin.host, origin.port) for grant in own):
                name, hosts = own[0].name, ", ".join(str(grant.pattern) for grant in own)
                raise InvalidInput(
                    f"{name} may be sent only to {hosts}. The operator can add a host with "
                    f"--secret {name}@{join_host(origin.host, origin.port)}."
                )
            if placeholder in self._problems:
                raise Unavailable(self._problems[placeholder])

    def swap(self, request: Request) -> Swapped:
        """Call `check` first. A path or a body keeps its placeholders: hosts store those."""
        if not self._values:
            return Swapped(request, False, self._blanker)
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
        has_secret = (target, headers) != (request.target, request.headers)
        swapped = replace(request, target=target, headers=headers)
        return Swapped(swapped, has_secret, self._blanker.with_more(logins))

    def _filled(self, text: bytes, *, is_query: bool = False) -> bytes:
        if MARK in text:
            for placeholder, value in self._values.items():
                spelled = quote_from_bytes(value, safe="").encode() if is_query else value
                text = text.replace(placeholder, spelled)
        return text
