"""Finds secrets that a host echoes in its reply, and redacts them."""

import base64
import html
import json
import re
from collections.abc import AsyncIterator, Iterator
from typing import Self
from urllib.parse import quote, quote_plus

# A shorter run of base64 would be found in unrelated data.
SHORTEST_BASE64 = 8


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

    def headers(self, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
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
