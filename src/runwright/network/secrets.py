"""Swaps secrets into requests for their placeholders, and redacts them from replies."""

import base64
import binascii
import html
import json
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self
from urllib.parse import quote, quote_plus

from runwright.errors import InvalidInput, Unavailable
from runwright.network.messages import Headers, Request, Upload
from runwright.rights import Rights
from runwright.settings.hosts import PLACEHOLDER_PREFIX, SecretGrant, join_host
from runwright.settings.secrets import lookup, stored_secrets

MARK = PLACEHOLDER_PREFIX.encode()
MAX_SECRET_BYTES = 16 * 1024
# A shorter run of base64 would be found in unrelated data.
SHORTEST_BASE64 = 8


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


def spellings(secret: bytes, placeholder: bytes) -> dict[bytes, bytes]:
    """Maps each form in which a host may echo a secret to the text that replaces it."""
    text = secret.decode()
    in_urls = [quote(text, safe=""), quote(text), quote_plus(text), quote(quote(text, safe=""))]
    in_urls += [re.sub("%..", lambda escape: escape[0].lower(), each) for each in in_urls]
    # A server may have read a header as Latin-1.
    in_json = [json.dumps(each)[1:-1] for each in (text, secret.decode("latin-1"))]
    in_json += [each.replace("/", "\\/") for each in in_json]
    in_json += [
        in_json[0].translate({ord(mark): f"\\u{ord(mark):04{case}}" for mark in marks})
        for marks, case in (("<>&", "x"), ("<>&='", "x"), ("<>&+'", "X"))  # Go, Gson, .NET
    ]
    escaped = [text, *in_urls, *in_json, html.escape(text), secret.decode("latin-1")]
    encoded = {each: b"*" * len(each) for each in _in_base64(secret)}
    return encoded | {each.encode(): placeholder for each in escaped}


def _in_base64(secret: bytes) -> Iterator[bytes]:
    """Yields the base64 characters that depend on the secret alone, at all three alignments."""
    for offset in range(3):
        first, last = -(-8 * offset // 6), 8 * (offset + len(secret)) // 6
        if last - first >= SHORTEST_BASE64:
            for encode in (base64.b64encode, base64.urlsafe_b64encode):
                yield encode(bytes(offset) + secret)[first:last]


class SecretFilter:
    """Removes secrets from a reply, also if they are escaped or split between its pieces.

    It is false if there are no secrets to remove.
    """

    def __init__(self, replacements: dict[bytes, bytes]) -> None:
        self._replacements = replacements
        self._needles = sorted(replacements, key=len, reverse=True)

    def __bool__(self) -> bool:
        return bool(self._needles)

    @property
    def longest(self) -> int:
        """The length of the longest spelling of a secret."""
        return len(self._needles[0])

    def finds(self, data: bytes) -> bool:
        return any(map(data.__contains__, self._needles))

    def with_more(self, replacements: dict[bytes, bytes]) -> Self:
        return type(self)(self._replacements | replacements) if replacements else self

    def redacted(self, data: bytes, *, keep_length: bool = False) -> bytes:
        """Replaces each secret with its placeholder, or with asterisks if the length must hold."""
        return self._split(data, len(data), keep_length)[0]

    def headers(self, headers: Headers) -> Headers:
        if not self.finds(b"\n".join(map(b":".join, headers))):
            return headers
        return [(self.redacted(name), self.redacted(value)) for name, value in headers]

    async def stream(
        self, pieces: AsyncIterator[bytes], *, keep_length: bool
    ) -> AsyncIterator[bytes]:
        """Redacts a stream, holding back the end of an unfinished line in case a secret starts.

        Holding back only what starts like a secret would tell the guest, by timing, how the secret
        starts.
        """
        held, most_held = b"", self.longest - 1
        async for piece in pieces:
            data = held + piece
            earliest = max(0, len(data) - most_held)
            ready, held = self._split(
                data, data.rfind(b"\n", earliest) + 1 or earliest, keep_length
            )
            if ready:
                yield ready
        if held:
            yield self.redacted(held, keep_length=keep_length)

    def _split(self, data: bytes, end: int, keep_length: bool) -> tuple[bytes, bytes]:
        """Redacts the secrets that start before `end`. Returns that part and the untouched rest."""
        found = [needle for needle in self._needles if needle in data]
        if not found:
            return data[:end], data[end:]
        parts, done = [], 0
        for match in re.finditer(b"|".join(map(re.escape, found)), data):
            if match.start() >= end:
                break
            replacement = b"*" * len(match[0]) if keep_length else self._replacements[match[0]]
            parts += [data[done : match.start()], replacement]
            done = match.end()
        end = max(end, done)
        return b"".join([*parts, data[done:end]]), data[end:]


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
